"""Which relays can reach which nodes. No I/O."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

_LIMITED_BROADCAST = "255.255.255.255"


class PacketRoute(NamedTuple):
    """Where a node's packet must leave from."""

    segment: str
    """The network segment, named by its broadcast address. Empty if unknown."""
    may_be_routed: bool
    """The address was set by hand, so it may be one that a router forwards."""

    @classmethod
    def to(cls, configured: str | None, discovered: str) -> "PacketRoute":
        """Takes the configured broadcast address if it names a segment, and else the discovered one."""
        if configured and configured != _LIMITED_BROADCAST:
            return cls(configured, may_be_routed=True)
        return cls(discovered, may_be_routed=False)


class Relay(NamedTuple):
    """One relay, named by its node."""

    node: str
    segments: frozenset[str]
    """The broadcast addresses of the segments that it is on. Empty if unknown."""
    live: bool
    version: str = ""


class Reach(NamedTuple):
    """The nodes whose relays can send a packet along one route."""

    live: frozenset[str]
    others: frozenset[str]
    """Relays that might reach it, but are off, failing, not yet probed, or on an unknown segment."""


class Segments:
    """The relays, indexed by network segment."""

    def __init__(self, relays: Iterable[Relay] = ()) -> None:
        self._relays = list(relays)
        self.versions = {relay.node: relay.version for relay in self._relays}
        self._by_segment: defaultdict[str, list[Relay]] = defaultdict(list)
        for relay in self._relays:
            for segment in relay.segments or ("",):
                self._by_segment[segment].append(relay)
        self._reach: dict[PacketRoute, Reach] = {}

    def reach(self, route: PacketRoute) -> Reach:
        """Returns the relays for a route: one shared object for all the nodes of a segment."""
        if route not in self._reach:
            self._reach[route] = self._find(route)
        return self._reach[route]

    def _find(self, route: PacketRoute) -> Reach:
        on_segment = self._by_segment.get(route.segment, [])
        unknown_segment = self._by_segment.get("", [])
        # A relay that is down still shows that its segment needs one of its own.
        if not route.segment or (route.may_be_routed and not on_segment):
            candidates = self._relays
        else:
            candidates = on_segment or unknown_segment
        live = frozenset(relay.node for relay in candidates if relay.live)
        return Reach(live, frozenset(relay.node for relay in (*candidates, *unknown_segment)) - live)
