"""Turns the ledger into the figures of one month, or of the latest days, as people and programs get them."""

import math
from collections.abc import Iterable

from msgspec import Struct

from cba_controller.status.ledger import Ledger, Saved
from cba_controller.status.schema import Figures

DAYS_IN_STATUS = 31


class Bill(Struct, frozen=True, rename="camel"):
    """What `cba report` shows."""

    month: str
    until: float
    """The time up to which sleep has been counted."""
    currency: str
    total: Figures
    days: list[Figures]
    nodes: list[Figures]
    notes: list[str]


def figures(saved: Saved, *, date: str = "", node: str = "") -> Figures:
    if saved.kwh is None:
        basis = ""
    elif saved.measured_kwh is None:
        basis = "estimated"
    else:
        basis = (
            "measured" if math.isclose(saved.measured_kwh, saved.kwh, rel_tol=0.001) else "partly measured"
        )
    return Figures(
        saved.hours,
        saved.kwh,
        saved.money,
        saved.kg_co2,
        saved.measured_kwh or 0,
        basis,
        date=date,
        node=node,
    )


def latest_days(ledger: Ledger) -> tuple[Figures, ...]:
    return tuple(figures(ledger.days[day], date=day) for day in sorted(ledger.days)[-DAYS_IN_STATUS:])


def bill(ledger: Ledger, month: str, until: float) -> Bill:
    """Returns the figures of a month, given as `2030-01`."""
    days = {day: ledger.days[day] for day in sorted(ledger.days) if day.startswith(month)}
    nodes = ledger.nodes.get(month, {})
    currencies = sorted({ledger.currencies.get(day, "") for day in days} - {""})
    total = sum(days.values(), Saved())
    return Bill(
        month,
        until,
        " and ".join(currencies),
        figures(total),
        [figures(saved, date=day) for day, saved in days.items()],
        [figures(nodes[name], node=name) for name in sorted(nodes)],
        _notes(ledger, list(days.values()), nodes.values(), currencies),
    )


def _notes(ledger: Ledger, days: list[Saved], nodes: Iterable[Saved], currencies: list[str]) -> list[str]:
    """Says what the figures leave out."""
    if not days:
        kept = f" The days on record are {min(ledger.days)} to {max(ledger.days)}." if ledger.days else ""
        return [f"No machine is on record as off in this month.{kept}"]
    nodes, with_kwh = list(nodes), [day for day in days if day.kwh is not None]
    notes = [
        (not nodes, "This month is no longer kept by node."),
        (
            not with_kwh or any(node.kwh is None for node in nodes),
            "Machines whose watts are unknown count in hours only: give them a meter, or set idleWatts.",
        ),
        (
            any(day.money is None for day in with_kwh),
            "Money is counted only from when energy.pricePerKwh is set.",
        ),
        (
            any(day.kg_co2 is None for day in with_kwh),
            "CO2 is counted only from when energy.gramsCo2PerKwh is set.",
        ),
        (len(currencies) > 1, "energy.currency changed in this month, so its sums mix currencies."),
    ]
    return [text for applies, text in notes if applies]
