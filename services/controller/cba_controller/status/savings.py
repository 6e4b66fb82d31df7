"""Works out for how long each machine has slept, and enters that in the ledger."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from cba_controller.config.schema import Energy
from cba_controller.lifecycle.evidence import has_rebooted, seems_up
from cba_controller.lifecycle.phase import request_of
from cba_controller.model import Node, PowerCapabilities, Snapshot
from cba_controller.status.ledger import Ledger, Saved, Sleep
from cba_controller.status.schema import ASLEEP, PowerState, Savings, Status
from cba_controller.status.states import state_of

_UNPRICED = Energy()
_READY_LINGERS = 120
"""A Node that is still Ready so long after its suspend has a kubelet that runs."""


class SavingsCounter(Struct, frozen=True):
    """The savings up to `ledger.until`. Each step goes on from there, so no time is counted twice."""

    ledger: Ledger = Ledger()
    asleep: Mapping[str, str] = {}
    """The state of each node that was off or suspended at `ledger.until`."""
    could_be_off: frozenset[str] = frozenset()
    """The nodes that could have been off then."""

    @classmethod
    def resumed(cls, status: Status | None, ledger: Ledger | None, energy: Energy) -> "SavingsCounter":
        """Returns the counter as an earlier controller published it, from whichever of the two is left."""
        if status is None:
            ledger = ledger or Ledger()
            return cls(ledger if ledger.until else replace(ledger, total=sum(ledger.days.values(), Saved())))
        ledger = ledger or Ledger.from_totals(status, energy)
        asleep = {node.name: node.state for node in status.nodes if node.state in ASLEEP}
        return cls(ledger if ledger.until else ledger.with_sums_of(status), asleep)

    @property
    def totals(self) -> Savings:
        return self.ledger.savings

    def interrupted(self) -> "SavingsCounter":
        """Returns the counter for a stale cache. Sleep meanwhile is counted later, from the Nodes' times."""
        return replace(self, could_be_off=frozenset())

    def redated(self, until: float) -> "SavingsCounter":
        """Returns the counter for a clock that has been set, with the same savings."""
        return replace(self, ledger=replace(self.ledger, since=min(self.ledger.since, until), until=until))

    def advanced(
        self, snapshot: Snapshot, could_be_off: frozenset[str], now: float, energy: Energy = _UNPRICED
    ) -> "SavingsCounter":
        """Returns the counter moved on to `now`."""
        start = self.ledger.until or now
        # A clock that steps back, or a new leader's that lags, must not count a stretch again.
        end = max(start, now)
        slept, asleep = [], {}
        for name, node in snapshot.nodes.items():
            state, since = state_of(node)
            if _is_asleep(node, state, end - since, snapshot.wiring_of(name)):
                began = _asleep_since(node, state, since)
                if began > end and name in self.asleep:  # It was stamped by a clock that ran ahead.
                    began = start
                asleep[name], span = state.value, (max(start, began), end)
            elif name in self.asleep:
                # Only a wake of ours says when the sleep ended.
                span = (start, min(since if state is PowerState.WAKING else node.history.woken_at, end))
            else:
                continue
            if span[0] < span[1]:
                suspended = asleep.get(name, self.asleep.get(name)) == PowerState.SUSPENDED
                slept.append(Sleep(name, *span, *snapshot.wiring_of(name).watts_saved(suspended=suspended)))
        spare = [
            Sleep(name, start, end, *power.watts_saved(suspended=power.suspends))
            for name in self.could_be_off & snapshot.nodes.keys()
            if (power := snapshot.wiring_of(name))
        ]
        ledger = replace(self.ledger, since=self.ledger.since or start, until=end)
        return SavingsCounter(ledger.counted(slept, spare, snapshot.nodes, energy), asleep, could_be_off)


def _is_asleep(node: Node, state: PowerState, lasted: float, power: PowerCapabilities) -> bool:
    """Its state alone does not tell: that of a disabled node stays as it is when somebody starts it."""
    return state in ASLEEP and not seems_up(node, power) and not (node.ready and abs(lasted) > _READY_LINGERS)


def _asleep_since(node: Node, state: PowerState, since: float) -> float:
    """Someone may have switched it on and off again while no controller ran, which a new boot ID shows."""
    is_same_boot = state is PowerState.SUSPENDED or (request_of(node).boot_id and not has_rebooted(node))
    return since if is_same_boot else max(since, node.ready_changed)
