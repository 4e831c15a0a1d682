"""One line of the doctor's report."""

import textwrap
from typing import Literal, NamedTuple, TypeAlias

GIB = 2**30
# A warning's server can start. `no` is for one of several choices.
Level: TypeAlias = Literal["ok", "warning", "no", "FAILED"]


class Finding(NamedTuple):
    level: Level
    topic: str
    fact: str
    advice: str = ""

    def __str__(self) -> str:
        lines = [f"{self.level:<8}{self.topic:<14}{self.fact}"]
        if self.advice:
            lines.append(textwrap.indent(self.advice, " " * 22))
        return "\n".join(lines)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
