"""Which hosts a handle may name. A handle comes from a client, and chooses where the server connects.

- Loopback is always allowed.
- An address is allowed if it is in a listed range, or if a listed name resolves to it.
- A name is allowed only if it is listed. A name that a client chose is never resolved.
"""

import asyncio
import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
Network = ipaddress.IPv4Network | ipaddress.IPv6Network

RESOLVE_LIMIT_S = 2
_NAME = re.compile(r"(?:[a-z0-9_-]+\.)*[a-z0-9_-]*[a-z][a-z0-9_-]*")


@dataclass(frozen=True)
class AllowedSenders:
    networks: tuple[Network, ...]
    names: frozenset[str]

    @classmethod
    def parse(cls, values: Iterable[str]) -> "AllowedSenders":
        """Each value holds hosts and CIDR ranges, with commas or spaces between them."""
        networks, names = [], set()
        for entry in re.findall(r"[^\s,;]+", " ".join(values)):
            try:
                networks.append(ipaddress.ip_network(entry.strip("[]"), strict=False))
            except ValueError:
                if not _NAME.fullmatch(_name(entry)):
                    raise ValueError(
                        "--allowed-senders takes host names, addresses and CIDR ranges, "
                        f"with no port or scheme. {entry!r} is none of them"
                    ) from None
                names.add(_name(entry))
        return cls(tuple(networks), frozenset(names))

    async def allows(self, host: str) -> bool:
        address = _address(host)
        if address is None:
            return _name(host) in {"localhost", *self.names}
        if address.is_loopback or any(address in network for network in self.networks):
            return True
        # Senders report addresses, and those behind a name come and go, so it is resolved each time.
        return any(address in found for found in await asyncio.gather(*map(_resolve, self.names)))


def _name(host: str) -> str:
    return host.lower().removesuffix(".")


def _address(host: str) -> Address | None:
    # A scope may hold any text, which would go into the connector's endpoint.
    if "%" in host:
        return None
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return (address.ipv4_mapped or address) if isinstance(address, ipaddress.IPv6Address) else address


async def _resolve(name: str) -> set[Address | None]:
    try:
        found = await asyncio.wait_for(asyncio.get_running_loop().getaddrinfo(name, None), RESOLVE_LIMIT_S)
    except (OSError, UnicodeError, asyncio.TimeoutError):
        return set()
    return {_address(str(endpoint[0])) for *_, endpoint in found}
