"""Keeps a Wake-on-LAN relay on for every machine that is off or about to go."""

from cba_controller.model import Node, Phase, Verdict, findings
from cba_controller.policy.context import PlanContext


class RelayCoverage:
    """Which relays stay on and which machines depend on them, as nodes are removed."""

    def __init__(self, context: PlanContext) -> None:
        self._snapshot = context.snapshot
        self._staying: set[str] = set()
        for node in context.in_phase(Phase.ON, Phase.DRAINED):
            context.requeue_at(node.history.may_stop_until)
            if node.ready and context.now >= node.history.may_stop_until:
                self._staying.add(node.name)
        self._dependants: dict[tuple[frozenset[str], frozenset[str]], str] = {}
        """For each set of live and silent relays, one of the machines that only they can wake."""
        for node in (*context.powered_down, *context.in_phase(Phase.DRAINING)):
            self.remove(node)

    def gap_without(self, node: Node) -> Verdict | None:
        """Returns which machine could not be woken once this one is off, or None."""
        own = self._snapshot.wiring_of(node.name).relays
        if own is not None and not self._another_stays(own, node):
            return Verdict(findings.NO_RELAY)
        for (live, silent), dependant in self._dependants.items():
            # A silent relay may only be restarting, and is then the sleeper's one way back.
            if (node.name in live or node.name in silent) and not self._another_stays(live, node):
                return Verdict(findings.LAST_RELAY, node=dependant)
        return None

    def remove(self, node: Node) -> None:
        self._staying.discard(node.name)
        if (power := self._snapshot.wiring_of(node.name)).relays is not None:
            self._dependants.setdefault((power.relays, power.silent_relays), node.name)

    def _another_stays(self, relays: frozenset[str], node: Node) -> bool:
        return any(relay != node.name and relay in self._staying for relay in relays)
