"""The address rules alone: nothing here connects or looks up a name."""

from ipaddress import ip_address

import pytest

from toolwave.dispatcher.builtin.web.addresses import AddressPolicy, is_public

NOT_PUBLIC = """
    0.0.0.0 0.1.2.3 10.0.0.1 100.64.0.1 100.100.100.200 127.0.0.1 127.255.0.1 168.63.129.16
    169.254.169.254 172.16.0.1 172.31.255.255 192.0.0.192 192.0.2.1 192.88.99.1 192.168.1.1
    198.18.0.1 203.0.113.1 224.0.0.1 240.0.0.1 255.255.255.255
    :: ::1 ::127.0.0.1 ::8.8.8.8 ::ffff:127.0.0.1 ::ffff:a9fe:a9fe ::ffff:0:10.0.0.1
    64:ff9b::10.0.0.1 64:ff9b:1::8.8.8.8 100::1 2001::1 2001:db8::1 2002:7f00:1:: 3fff::1
    fc00::1 fd00:ec2::254 fe80::1 fe80::1%eth0 fec0::1 ff02::1 ff0e::1
"""
PUBLIC = "1.1.1.1 172.32.0.1 100.128.0.1 2606:4700::1 2001:4860::1 ::ffff:8.8.8.8 64:ff9b::8.8.8.8"


def test_which_addresses_are_public() -> None:
    addresses = (NOT_PUBLIC + PUBLIC).split()
    assert [address for address in addresses if is_public(ip_address(address))] == PUBLIC.split()


@pytest.mark.parametrize(
    ("host", "address", "permitted"),
    [
        ("any.test", "1.1.1.1", True),
        ("any.test", "10.1.2.3", True),
        ("any.test", "::ffff:10.1.2.3", True),
        ("any.test", "10.2.0.1", False),
        ("any.test", "::1", True),
        ("any.test", "127.0.0.1", False),
        ("any.test", "0x7f.1", False),
        ("wiki.test.", "192.168.0.1", True),
        ("xn--bcher-kva.test", "192.168.0.1", True),
        ("sub.wiki.test", "192.168.0.1", False),
    ],
)
def test_the_allow_list(host: str, address: str, permitted: bool) -> None:
    policy = AddressPolicy(["10.1.0.0/16", "[::1]", "Wiki.Test", "bücher.test"])
    assert policy.permits(host, address) == permitted


@pytest.mark.parametrize(
    "entry", ["", "http://a.test", "a.test:80", "*.test", "10.0.0.0/33", "10.1"]
)
def test_an_entry_that_could_never_match_is_refused(entry: str) -> None:
    with pytest.raises(ValueError, match="web_allow"):
        AddressPolicy([entry])
