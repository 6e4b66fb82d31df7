"""What was saved on each day, and by each node in each month. Each hour is priced when it is counted."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime, time, timedelta
from functools import lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from cba_controller.config.schema import Energy
from cba_controller.model.versions import decode_versioned
from cba_controller.status.schema import Status

HOUR = 3600
LEDGER_VERSION = 1
DAYS_KEPT = 400
MONTHS_KEPT = 14
MOST_NODE_MONTHS = 10_000
"""Bounds the size. At 5,000 nodes, only the last two months are kept by node."""
_DIGITS_STORED = 9


class Saved(Struct, frozen=True, gc=False, array_like=True):
    """A sum of savings. A figure is None if nothing in the sum had the watts or the price that it needs."""

    hours: float = 0
    kwh: float | None = None
    measured_kwh: float | None = None
    """The part of `kwh` for which both the idle draw and the draw asleep had been measured."""
    money: float | None = None
    kg_co2: float | None = None

    def __add__(self, other: "Saved") -> "Saved":
        return Saved(
            self.hours + other.hours,
            _plus(self.kwh, other.kwh),
            _plus(self.measured_kwh, other.measured_kwh),
            _plus(self.money, other.money),
            _plus(self.kg_co2, other.kg_co2),
        )


def _plus(a: float | None, b: float | None) -> float | None:
    return a if b is None else b if a is None else a + b


class Sleep(NamedTuple):
    """A stretch for which one machine was asleep."""

    node: str
    start: float
    end: float
    watts: float | None
    """What it saved meanwhile."""
    measured: bool = False

    @property
    def hours(self) -> float:
        return (self.end - self.start) / HOUR


def _priced(hours: float, watts: float | None, energy: Energy, *, measured: bool = False) -> Saved:
    """Returns what it is worth to save so many watts for so many hours."""
    if watts is None:
        return Saved(hours)
    kwh, price, grams = hours * watts / 1000, energy.price_per_kwh, energy.grams_co2_per_kwh
    money, kg_co2 = None if price is None else kwh * price, None if grams is None else kwh * grams / 1000
    return Saved(hours, kwh, kwh if measured else None, money, kg_co2)


class Ledger(Struct, frozen=True):
    """Days are keyed as `2030-01-31`, and months as `2030-01`."""

    version: int = LEDGER_VERSION
    days: Mapping[str, Saved] = {}
    currencies: Mapping[str, str] = {}
    """By day, for the days that have money."""
    nodes: Mapping[str, Mapping[str, Saved]] = {}
    """By month, and then by node."""

    @classmethod
    def decode(cls, text: str) -> "Ledger":
        """Raises ValueError for damaged JSON or a newer format."""
        return decode_versioned(text, cls, LEDGER_VERSION)

    @classmethod
    def from_totals(cls, status: Status, energy: Energy) -> "Ledger":
        """Spreads the totals of a release that kept no days evenly over the time in which it counted them."""
        totals = status.savings
        length = (totals.until - totals.since) / HOUR
        if length <= 0 or not totals.machine_hours:
            return cls()
        shares = {day: hours / length for day, hours in _by_day(totals.since, totals.until, energy.time_zone)}
        months: dict[str, float] = defaultdict(float)
        for day, share in shares.items():
            months[day[:7]] += share
        watts = None if totals.estimated_kwh is None else 1000 * totals.estimated_kwh / totals.machine_hours
        days = {day: _priced(share * totals.machine_hours, watts, energy) for day, share in shares.items()}
        sleepers = [node for node in status.nodes if node.hours_off]
        nodes = {
            month: {node.name: _priced(share * node.hours_off, node.idle_watts, energy) for node in sleepers}
            for month, share in months.items()
        }
        currencies = {day: energy.currency for day, saved in days.items() if saved.money is not None}
        return cls(days=days, currencies=currencies, nodes=dict(_latest_months(nodes)))

    def encode(self) -> bytes:
        """Returns the JSON, with fewer digits where there are most figures."""
        nodes = {
            month: {
                name: [v and float(f"{v:.{_DIGITS_STORED}g}") for v in astuple(s)] for name, s in of.items()
            }
            for month, of in self.nodes.items()
        }
        return msgspec.json.encode(msgspec.structs.asdict(self) | {"nodes": nodes})

    def with_sleeps(self, sleeps: Iterable[Sleep], energy: Energy) -> "Ledger":
        """Returns the ledger with these stretches added, and its oldest days and months dropped."""
        days: dict[str, Saved] = defaultdict(Saved, self.days)
        currencies, nodes = dict(self.currencies), dict(self.nodes)
        changed: dict[str, dict[str, Saved]] = {}
        for sleep in sleeps:
            for day, hours in _by_day(sleep.start, sleep.end, energy.time_zone):
                saved, month = _priced(hours, sleep.watts, energy, measured=sleep.measured), day[:7]
                days[day] += saved
                if saved.money is not None:
                    currencies[day] = energy.currency
                if month not in changed:
                    nodes[month] = changed[month] = defaultdict(Saved, nodes.get(month, {}))
                changed[month][sleep.node] += saved
        if not changed:
            return self
        kept = sorted(days)[-DAYS_KEPT:]
        return Ledger(
            days={day: days[day] for day in kept},
            currencies={day: currencies[day] for day in kept if day in currencies},
            nodes=dict(_latest_months(nodes)),
        )


@lru_cache(64)  # Most machines sleep through the same stretch.
def _by_day(start: float, end: float, zone: ZoneInfo) -> list[tuple[str, float]]:
    """Returns each day that the stretch touches, with its hours in that day."""
    parts = []
    start = max(start, end - DAYS_KEPT * 24 * HOUR)
    day = datetime.fromtimestamp(start, zone).date()
    while start < end:
        following = day + timedelta(days=1)
        until = min(end, datetime.combine(following, time(), zone).timestamp())
        if until > start:
            parts.append((day.isoformat(), (until - start) / HOUR))
        start, day = max(start, until), following
    return parts


def _latest_months(nodes: Mapping[str, Mapping[str, Saved]]) -> Iterator[tuple[str, Mapping[str, Saved]]]:
    entries = 0
    for number, month in enumerate(sorted(nodes, reverse=True)[:MONTHS_KEPT]):
        entries += len(nodes[month])
        if number and entries > MOST_NODE_MONTHS:
            return
        yield month, dict(nodes[month])
