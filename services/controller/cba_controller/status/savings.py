"""Counts the hours that machines spend off, and the energy that this saves."""

from collections.abc import Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from cba_controller.config.schema import Energy
from cba_controller.lifecycle.evidence import has_rebooted
from cba_controller.lifecycle.phase import request_of
from cba_controller.model import Node, Snapshot
from cba_controller.status.ledger import Ledger, Sleep
from cba_controller.status.schema import ASLEEP, PowerState, Savings, Status
from cba_controller.status.states import state_of

_UNPRICED = Energy()


class SavingsCounter(Struct, frozen=True):
    """The savings up to `totals.until`. Each step goes on from there, so no time is counted twice."""

    totals: Savings = Savings()
    hours_off: Mapping[str, float] = {}
    hours_could_be_off: Mapping[str, float] = {}
    asleep: Mapping[str, str] = {}
    """The state of each node that was off or suspended at `totals.until`."""
    could_be_off: frozenset[str] = frozenset()
    """The nodes that could have been off then."""
    ledger: Ledger = Ledger()

    @classmethod
    def resumed(cls, status: Status, ledger: Ledger | None, energy: Energy) -> "SavingsCounter":
        """Returns the counter as an earlier controller published it, with or without a ledger."""
        return cls(
            status.savings,
            {node.name: node.hours_off for node in status.nodes},
            {node.name: node.hours_could_be_off for node in status.nodes},
            {node.name: node.state for node in status.nodes if node.state in ASLEEP},
            ledger=ledger or Ledger.from_totals(status, energy),
        )

    def interrupted(self) -> "SavingsCounter":
        """Returns the counter for a stale cache. Sleep meanwhile is counted later, from the Nodes' times."""
        return replace(self, could_be_off=frozenset())

    def advanced(
        self, snapshot: Snapshot, could_be_off: frozenset[str], now: float, energy: Energy = _UNPRICED
    ) -> "SavingsCounter":
        """Returns the counter moved on to `now`."""
        totals = self.totals
        start = totals.until or now
        # A clock that steps back, or a new leader's that lags, must not count a stretch again.
        end = max(start, now)
        slept, asleep = [], {}
        for name, node in snapshot.nodes.items():
            state, since = state_of(node)
            if state is PowerState.SUSPENDED or (state is PowerState.OFF and not node.ready):
                asleep[name], span = state.value, (max(start, _asleep_since(node, state, since)), end)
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
        return SavingsCounter(
            Savings(
                since=totals.since or start,
                until=end,
                machine_hours=totals.machine_hours + sum(sleep.hours for sleep in slept),
                estimated_kwh=_add_kwh(totals.estimated_kwh, slept),
                could_be_off_hours=totals.could_be_off_hours + sum(sleep.hours for sleep in spare),
                could_be_off_estimated_kwh=_add_kwh(totals.could_be_off_estimated_kwh, spare),
                measured_kwh=_add_kwh(totals.measured_kwh, (each for each in slept if each.measured)) or 0,
            ),
            _add_hours(self.hours_off, slept, snapshot),
            _add_hours(self.hours_could_be_off, spare, snapshot),
            asleep,
            could_be_off,
            self.ledger.with_sleeps(slept, energy),
        )


def _asleep_since(node: Node, state: PowerState, since: float) -> float:
    """Someone may have switched it on and off again while no controller ran, which a new boot ID shows."""
    is_same_boot = state is PowerState.SUSPENDED or (request_of(node).boot_id and not has_rebooted(node))
    return since if is_same_boot else max(since, node.ready_changed)


def _add_hours(total: Mapping[str, float], sleeps: Iterable[Sleep], snapshot: Snapshot) -> dict[str, float]:
    more = {sleep.node: sleep.hours for sleep in sleeps}
    names = (total.keys() | more.keys()) & snapshot.nodes.keys()
    return {name: total.get(name, 0) + more.get(name, 0) for name in names}


def _add_kwh(total: float | None, sleeps: Iterable[Sleep]) -> float | None:
    for sleep in sleeps:
        if sleep.watts is not None:
            total = (total or 0) + sleep.hours * sleep.watts / 1000
    return total
