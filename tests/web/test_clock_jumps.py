"""Only time that was slept is counted, whatever the clock or a stored state says."""

import pytest
from msgspec.structs import replace

from cba_controller.model import PowerCapabilities
from cba_controller.status.ledger_clock import SETTLE_SECONDS
from tests.support.builders import HOUR
from tests.web.scenes import T0, TrackedReplica, cluster_of, node_in

YEARS = 2 * 365 * 24 * HOUR
ASLEEP = cluster_of(node_in("a", "off"))
JUMPS = [YEARS, -YEARS, 8 * HOUR, -8 * HOUR, 30, -30]


async def seconds_saved(replica, snapshot=ASLEEP, after=0):
    return round((await replica.sees(snapshot, after=after)).savings.machine_hours * HOUR)


async def an_hour_asleep():
    replica = TrackedReplica()
    await replica.sees(ASLEEP)
    await replica.sees(ASLEEP, after=HOUR)
    return replica


async def successor_of(replica, *, error):
    last, successor = await replica.tracker.status(), TrackedReplica("next", replica.now + 10, error=error)
    successor.tracker.resume(last.status, last.ledger)
    return successor


@pytest.mark.parametrize("jump", JUMPS)
async def test_a_brief_jump_leaves_no_trace(jump):
    replica = await an_hour_asleep()
    replica.error = jump
    assert await seconds_saved(replica, after=3) == HOUR + 3
    replica.error = 0
    assert await seconds_saved(replica, after=7) == HOUR + 10
    status = (await replica.tracker.status()).status
    assert status.savings.until == replica.now
    assert len(status.days) <= 2


@pytest.mark.parametrize("jump", JUMPS)
async def test_a_clock_that_stays_set_is_followed_and_the_jump_is_not_counted(jump):
    replica = await an_hour_asleep()
    for rounds, replica.error in enumerate((jump, 0), 1):
        for _ in range(10):
            status = await replica.sees(ASLEEP, after=60)
        assert status.savings.machine_hours * HOUR == pytest.approx(HOUR + 600 * rounds)
        assert status.savings.until == replica.now + replica.error


@pytest.mark.parametrize("jump", [YEARS, -YEARS])
async def test_a_leader_that_starts_on_a_wrong_clock_counts_the_true_gap(jump):
    successor = await successor_of(await an_hour_asleep(), error=jump)
    assert await seconds_saved(successor) == HOUR
    successor.error = 0
    assert await seconds_saved(successor, after=3) == HOUR + 13


@pytest.mark.parametrize(("error", "gap"), [(-YEARS, 0), (72 * HOUR, 72 * HOUR + 10)])
async def test_a_ledger_that_is_far_from_the_clock_goes_on_once_the_clock_has_held(error, gap):
    successor = await successor_of(await an_hour_asleep(), error=error)
    assert await seconds_saved(successor) == HOUR
    await successor.sees(ASLEEP, after=SETTLE_SECONDS)
    before = await seconds_saved(successor, after=1)
    assert HOUR + gap <= before <= HOUR + gap + SETTLE_SECONDS + 1
    assert await seconds_saved(successor, after=60) == before + 60


async def test_a_sleep_that_was_stamped_in_the_future_counts_from_when_it_was_seen():
    replica, snapshot = TrackedReplica(), cluster_of(node_in("a", "off", T0 + YEARS))
    await replica.sees(snapshot)
    assert await seconds_saved(replica, snapshot, after=60) == 60


@pytest.mark.parametrize(
    ("turned_ready", "answers", "after"),
    [(T0 + 1, False, 10), (0, True, 10), (0, False, HOUR)],
    ids=["Ready again", "its agent answers", "Ready throughout"],
)
async def test_a_suspended_machine_that_runs_saves_nothing(turned_ready, answers, after):
    node = replace(node_in("a", "off", T0, ready=True, resumes=0), ready_changed=turned_ready)
    snapshot = cluster_of(node, wiring={"a": PowerCapabilities(answers_though_suspended=answers)})
    replica = TrackedReplica()
    await replica.sees(snapshot)
    assert await seconds_saved(replica, snapshot, after) == 0
