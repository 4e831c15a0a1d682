"""The values of `format` that a grammar holds, as patterns."""

_HEX = "[0-9a-fA-F]"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_MINUTE})"
# A unit may be skipped, as in `PT1H30S`: RFC 3339 says no, but ISO 8601 and validators say yes.
_CLOCK = r"T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S)"
_LABEL = r"[A-Za-z0-9]+(-+[A-Za-z0-9]+)*"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_GROUP = r"[0-9a-fA-F]{1,4}"
_URI_PART = r"([\w.~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})"
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P((\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({_CLOCK})?|{_CLOCK}|\d+W)",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_LABEL}(\.{_LABEL})*",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": "|".join(
        [f"({_GROUP}:){{7}}{_GROUP}", f"::({_GROUP}(:{_GROUP}){{0,6}})?", f"({_GROUP}:){{7}}:"]
        + [f"({_GROUP}:){{{n}}}:({_GROUP}(:{_GROUP}){{0,{6 - n}}})?" for n in range(1, 7)]
        + [f"({_GROUP}:){{6}}{_IPV4}", f"::({_GROUP}:){{0,5}}{_IPV4}"]
        + [f"({_GROUP}:){{{n}}}:({_GROUP}:){{0,{5 - n}}}{_IPV4}" for n in range(1, 6)]
    ),
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:(//\[[0-9a-fA-F:.]+\])?{_URI_PART}*(#{_URI_PART}*)?",
    "uuid": "-".join(f"[0-9a-fA-F]{{{count}}}" for count in (8, 4, 4, 4, 12)),
    # Pydantic's names for a UUID of one version.
    **{
        f"uuid{v}": f"{_HEX}{{8}}-{_HEX}{{4}}-{v}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"
        for v in "1345678"
    },
}
