"""Savings by day and by node: their prices, their limits, and what earlier releases stored."""

import base64
import json
import random
from datetime import UTC, date, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from cba_controller.config.schema import Energy
from cba_controller.model import PowerCapabilities
from cba_controller.model.draw import Draw
from cba_controller.status.bill import bill
from cba_controller.status.build import build
from cba_controller.status.ledger import DAYS_KEPT, Ledger, Saved, Sleep
from cba_controller.status.savings import SavingsCounter
from cba_controller.status.schema import NodeStatus, Savings, Status
from cba_controller.status.store import pack
from cba_controller.status.usage import MOST_POINTS, advance_usage
from tests.support.builders import HOUR, a_config, a_pod
from tests.web.scenes import cluster_of, large_cluster, node_in, plan_for

DAY = 24 * HOUR
MARCH = datetime(2030, 3, 1, tzinfo=UTC).timestamp()
PRICED = Energy(price_per_kwh=0.25, currency="EUR", grams_co2_per_kwh=400)


def amounts(row):
    return row.machine_hours_off, row.kwh_saved, row.money_saved, row.kg_co2_saved, row.basis


def test_a_saving_is_idle_less_asleep_and_says_what_it_rests_on():
    metered = PowerCapabilities(idle_watts=110, draw=Draw(idle=110, off=10, suspended=60))
    snapshot = cluster_of(
        *(node_in(name, "off", MARCH) for name in ("metered", "guessed", "unknown")),
        node_in("suspended", "off", MARCH, resumes=0),
        watts={"guessed": 200},
        wiring={"metered": metered, "suspended": metered},
    )
    counter = SavingsCounter().advanced(snapshot, frozenset(), MARCH)

    result = bill(counter.advanced(snapshot, frozenset(), MARCH + 10 * HOUR, PRICED).ledger, "2030-03", 0)

    assert {row.node: amounts(row) for row in result.nodes} == {
        "guessed": (10, 2, 0.5, 0.8, "estimated"),
        "metered": (10, 1, 0.25, 0.4, "measured"),
        "suspended": (10, 0.5, 0.125, 0.2, "measured"),
        "unknown": (10, None, None, None, ""),
    }
    assert amounts(result.total) == (40, 3.5, 0.875, pytest.approx(1.4), "partly measured")
    assert (result.total.kwh_measured, result.currency) == (1.5, "EUR")
    assert "watts are unknown" in result.notes[0]


def test_a_new_price_leaves_the_past_as_it_was():
    ledger = Ledger().with_sleeps([Sleep("a", MARCH, MARCH + HOUR, 1000)], PRICED)
    dearer = Energy(price_per_kwh=1, currency="EUR")
    ledger = Ledger.decode(ledger.encode().decode())
    ledger = ledger.with_sleeps([Sleep("a", MARCH + DAY, MARCH + DAY + HOUR, 1000)], dearer)
    result = bill(ledger, "2030-03", 0)
    assert [row.money_saved for row in (*result.days, *result.nodes, result.total)] == [0.25, 1, 1.25, 1.25]


def test_days_begin_in_the_configured_zone_and_may_have_23_hours():
    sleep = Sleep("a", MARCH + 29 * DAY, MARCH + 31 * DAY, None)
    ledger = Ledger().with_sleeps([sleep], Energy(time_zone="Europe/Berlin"))
    hours = {day: saved.hours for day, saved in ledger.days.items()}
    assert hours == {"2030-03-30": 23, "2030-03-31": 23, "2030-04-01": 2}
    assert [ledger.nodes[month]["a"].hours for month in ("2030-03", "2030-04")] == [46, 2]


@given(st.lists(st.integers(1, 3 * DAY), min_size=1, max_size=12))
def test_days_nodes_and_totals_agree_however_often_we_count(steps):
    snapshot = cluster_of(node_in("a", "off", MARCH), node_in("b", "off", MARCH), watts={"a": 80})
    counter, now = SavingsCounter().advanced(snapshot, frozenset(), MARCH), MARCH
    for step in steps:
        counter = counter.advanced(snapshot, frozenset(), now := now + step, PRICED)
    by_node = (saved for month in counter.ledger.nodes.values() for saved in month.values())
    for total in (sum(counter.ledger.days.values(), Saved()), sum(by_node, Saved())):
        assert (total.hours, total.kwh) == pytest.approx(
            (2 * sum(steps) / HOUR, counter.totals.estimated_kwh)
        )


def test_totals_without_a_ledger_carry_over():
    totals = Savings(MARCH - DAY, MARCH + 3 * DAY, machine_hours=40, estimated_kwh=4)
    status = Status(1, 0, savings=totals, nodes=(NodeStatus("a", hours_off=40, idle_watts=100),))
    ledger = SavingsCounter.resumed(status, None, PRICED).ledger
    for month, share in (("2030-02", 1), ("2030-03", 3)):
        result = bill(ledger, month, 0)
        expected = pytest.approx((10 * share, share, 0.25 * share, 0.4 * share))
        assert [amounts(row)[:4] for row in (result.total, *result.nodes)] == [expected] * 2


def a_counter_and_its_status(hours=10):
    """One machine has slept, one has too and was deleted, and one could have."""
    metered = {"a": PowerCapabilities(idle_watts=110, draw=Draw(idle=110, off=10))}
    nodes, spare = (node_in("a", "off", MARCH), node_in("spare")), frozenset({"spare"})
    snapshot = cluster_of(*nodes, watts={"spare": 50}, wiring=metered)
    earlier = cluster_of(*nodes, node_in("gone", "off", MARCH), watts={"spare": 50}, wiring=metered)
    counter = SavingsCounter().advanced(earlier, spare, MARCH).advanced(earlier, spare, MARCH + HOUR)
    counter = counter.advanced(snapshot, spare, MARCH + hours * HOUR, PRICED)
    return counter, build(snapshot, plan_for(snapshot), a_config(), MARCH, counter)


def test_the_ledger_alone_holds_all_that_the_status_shows():
    counter, status = a_counter_and_its_status()
    assert status.savings == Savings(MARCH, MARCH + 10 * HOUR, 11, 1, 10, 0.5, 1)
    stored = Ledger.decode(counter.ledger.encode().decode())
    ledger = SavingsCounter.resumed(Status(1, 0), stored, PRICED).ledger
    assert ledger.savings == status.savings
    assert (ledger.hours_off, ledger.hours_could_be_off) == ({"a": 10}, {"spare": 10})


def test_a_ledger_that_0_1_0_has_rewritten_keeps_its_days_and_takes_its_sums_from_the_status():
    counter, status = a_counter_and_its_status()
    whole = json.loads(counter.ledger.encode())
    rewritten = {key: whole[key] for key in ("version", "days", "currencies", "nodes")}
    assert rewritten["version"] == 1
    ledger = SavingsCounter.resumed(status, Ledger.decode(json.dumps(rewritten)), Energy()).ledger
    assert (ledger.savings, ledger.days) == (status.savings, counter.ledger.days)
    assert (ledger.hours_off["a"], ledger.hours_could_be_off["spare"]) == (10, 10)


def test_the_sums_outlast_the_days_and_months():
    _, status = a_counter_and_its_status(hours=500 * 24)
    assert (status.savings.machine_hours, status.node("a").hours_off) == (12_001, 12_000)


@pytest.mark.parametrize(
    ("after", "hours"),
    [
        pytest.param(
            replace(node_in("a", "off", MARCH, boot_id="a-boot-1"), ready_changed=MARCH + HOUR),
            5,
            id="restamped",
        ),
        pytest.param(node_in("a", since=MARCH + 3 * HOUR, woken_at=MARCH + 2 * HOUR), 2, id="woken by us"),
    ],
)
def test_a_crash_loses_no_time(after, hours):
    last = Status(1, MARCH, savings=Savings(MARCH, MARCH), nodes=(NodeStatus("a", "off"),))
    counter = SavingsCounter.resumed(last, None, PRICED).advanced(
        cluster_of(after), frozenset(), MARCH + 5 * HOUR
    )
    assert counter.totals.machine_hours == hours


def test_400_days_fit_beside_the_whole_status_of_5000_nodes():
    snapshot, plan = large_cluster(5000)
    dice, first = random.Random(1), date(2030, 3, 1) - timedelta(500)

    def noise():
        return Saved(*(dice.uniform(1, 700) for _ in range(5)))

    days = {(first + timedelta(n)).isoformat(): noise() for n in range(500)}
    months = {month: {name: noise() for name in snapshot.nodes} for month in ("2030-01", "2030-02")}
    sleeps = [
        Sleep(name, MARCH, MARCH + dice.uniform(1, HOUR), dice.uniform(50, 500), True)
        for name in snapshot.nodes
    ]
    ledger = Ledger(days=days, nodes=months).with_sleeps(sleeps, PRICED)
    status = build(snapshot, plan, a_config(), MARCH)

    files = pack(status, ledger)["binaryData"]

    assert (len(ledger.days), sorted(ledger.nodes)) == (DAYS_KEPT, ["2030-02", "2030-03"])
    assert sum(len(base64.b64decode(file)) for file in files.values()) < 2**20
    assert files.items() > pack(status)["binaryData"].items()
    assert "no longer kept by node" in bill(ledger, "2030-01", 0).notes[0]


def test_machines_on_are_set_against_the_fewest_that_would_hold_the_requests():
    nodes = [
        node_in("a"),
        node_in("b"),
        node_in("c", "waking"),
        node_in("d", "off"),
        node_in("e", managed=False),
    ]
    busy = cluster_of(*nodes, pods=[a_pod("p", "a", cpu=9), a_pod("q", "b", cpu=9), a_pod("r", "e", cpu=16)])
    quiet, points = cluster_of(*nodes), ()
    for minute in range(1000):
        snapshot = (busy, quiet)[minute % 2]
        points = advance_usage(
            points, snapshot, plan_for(snapshot), a_config(min_nodes=1), MARCH + 60 * minute
        )
    assert [(point.on, point.needed) for point in points[-2:]] == [(3, 2), (3, 1)]
    assert (points[0].at, len(points) <= MOST_POINTS) == (MARCH, True)
