import pytest

from trunkline.shared.transport.addresses import parse_address


@pytest.mark.parametrize(
    ("url", "canonical", "local"),
    [
        ("tcp://127.0.0.1:80/", "tcp://127.0.0.1:80", True),
        ("TCP://LocalHost:080", "tcp://localhost:80", True),
        ("tcp://[0:0::1]:80", "tcp://[::1]:80", True),
        ("ipc:///run/A b", "ipc:///run/A b", True),
        ("tcp://0.0.0.0:80", "tcp://0.0.0.0:80", False),
        ("tcp://*:80", "tcp://*:80", False),
        ("tcp://127.0.0.1.example:80", "tcp://127.0.0.1.example:80", False),
        ("dns://Workers.example:80", "dns://workers.example:80", False),
    ],
)
def test_spellings_of_one_address_are_equal(url, canonical, local):
    address = parse_address(url)
    assert (str(address), address.local) == (canonical, local)
    assert parse_address(canonical) == address


@pytest.mark.parametrize(
    "url",
    [
        "",
        "host:80",
        "http://host:80",
        "tcp://host",
        "tcp://host:0",
        "tcp://host:65536",
        "tcp://host:80\n",
        "tcp://a;b:80",
        "tcp://[::1::]:80",
        "ipc://relative",
        "ipc:///a\0b",
        "ipc:///\ud800",
        "ipc:///" + "a" * 200,
        "tcp://" + "a" * 2000 + ":80",
    ],
    ids=lambda url: ascii(url[:20]),
)
def test_anything_else_is_refused(url):
    with pytest.raises(ValueError, match=r"URL|longer than"):
        parse_address(url)
