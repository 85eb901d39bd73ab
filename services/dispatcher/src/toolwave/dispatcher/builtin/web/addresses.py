"""Decides which addresses `web_fetch` may connect to. Nothing here touches the network."""

import re
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

Address = IPv4Address | IPv6Address

_GLOBAL_UNICAST = IPv6Network("2000::/3")
_NAT64 = IPv6Network("64:ff9b::/96")
# Not public, though `is_global` says that they are in some or all versions of Python.
_SPECIAL = tuple(
    ip_network(network)
    for network in (
        "168.63.129.16/32",  # Azure's host agent
        "192.0.0.0/24",  # protocol assignments
        "192.88.99.0/24",  # 6to4 relays
        "2001::/23",  # protocol assignments, Teredo among them
        "2002::/16",  # 6to4
        "3fff::/20",  # documentation
    )
)
_HOST_NAME = re.compile(r"([\w-]+\.)*[\w-]*[a-z][\w-]*", re.ASCII)


def is_public(address: Address) -> bool:
    address = _unmapped(address)
    # An IPv6-only network reaches every IPv4 site through NAT64.
    if address in _NAT64:
        address = IPv4Address(address.packed[-4:])
    if address.version == 6 and address not in _GLOBAL_UNICAST:
        return False
    special = address.is_multicast or any(address in network for network in _SPECIAL)
    return address.is_global and not special


class AddressPolicy:
    """Public addresses, and the hosts and ranges of the setting `web_allow`."""

    def __init__(self, allowed: Sequence[str]) -> None:
        self._networks: list[IPv4Network | IPv6Network] = []
        self._hosts: set[str] = set()
        for entry in allowed:
            try:
                self._networks.append(ip_network(entry.strip("[]"), strict=False))
            except ValueError:
                self._hosts.add(_host_name(entry))

    def permits(self, host: str, address: str) -> bool:
        """Whether a URL's `host`, in ASCII, may be reached at `address`."""
        if host.lower().removesuffix(".") in self._hosts:
            return True
        try:
            parsed = _unmapped(ip_address(address))
        except ValueError:
            return False
        return is_public(parsed) or any(parsed in network for network in self._networks)


def _unmapped(address: Address) -> Address:
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address


def _host_name(entry: str) -> str:
    with suppress(UnicodeError):
        name = entry.encode("idna").decode().lower().removesuffix(".")
        if _HOST_NAME.fullmatch(name):
            return name
    raise ValueError(
        f'web_allow has "{entry}", which is no host name, address or CIDR range; '
        "give one of those, with no scheme, port or wildcard"
    )
