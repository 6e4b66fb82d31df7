"""This controller takes over from what each release has stored."""

import json
from functools import partial

import pytest

from cba_controller.model import Phase, codec
from cba_sandbox import workloads
from tests.compatibility import scenario, stored_objects
from tests.compatibility.release import RELEASES, SAMPLES
from tests.compatibility.scenario import ASLEEP, STATES, node_in, published_status, slots, states_in
from tests.support.model.world import flattened
from tests.support.sandbox_waiting import eventually

HOUR = 3600
HOLDS = {"held-on": "on", "held-off": "off", "held-drained": "drain"}


@pytest.fixture
def cba(run):
    """Runs the `cba` of either release, which must succeed, and returns what it printed."""

    async def run_cba(program, *args):
        result = await run(program, *args)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run_cba


async def status_after(api, earlier):
    """Waits until another controller than the one that made `earlier` has published a current status."""

    async def taken_over():
        status = await published_status(api)
        return status["controller"] != earlier["controller"] and not status["stale"] and status

    return await eventually(taken_over)


def seconds_added(before, after, name):
    return (node_in(after, name)["hoursOff"] - node_in(before, name)["hoursOff"]) * HOUR


def assert_savings_carried_on(before, after):
    """Each sleeper gains just the time between the two statuses, during which it never woke."""
    old, new = before["savings"], after["savings"]
    elapsed = new["until"] - old["until"]
    assert old["machineHours"] > 0
    assert elapsed > 0
    assert new["since"] == old["since"]
    added = {name: seconds_added(before, after, name) for name in STATES}
    assert added == pytest.approx({name: elapsed if name in ASLEEP else 0 for name in STATES}, abs=0.01)
    hours = old["machineHours"] + len(ASLEEP) * elapsed / HOUR
    assert new["machineHours"] == pytest.approx(hours, rel=1e-3)
    assert new["estimatedKwh"] == pytest.approx(hours * scenario.IDLE_WATTS / 1000, rel=1e-3)


async def assert_work_carried_on(rack, controller, cba, before):
    """Checks all that `controller` owes to the one whose last status was `before`."""
    api, earlier_power_events = rack.api, len(rack.history)
    first = await status_after(api, before)
    assert states_in(first) == STATES
    assert node_in(first, "draining")["since"] == node_in(before, "draining")["since"]
    assert await slots(api) == ["draining"]
    assert rack["draining"].workloads == ["db-0", "db-1"]
    assert_savings_carried_on(before, first)

    await scenario.let_pods_stop(rack, "db")
    for name in ("sleeper-1", "held-off"):
        await api.create(workloads.pod(f"for-{name}", nodeSelector={"kubernetes.io/hostname": name}))
    await cba("on", "sleeper-2", "--no-wait")

    async def finished():
        status = await controller.status()
        wanted = STATES | {"draining": "off", "sleeper-1": "on", "sleeper-2": "on"}
        return states_in(status) == wanted and not await slots(api) and status

    await eventually(lambda: rack.running("db") == ["keeper"] * 2)
    await eventually(lambda: rack.running("for-sleeper-1") == ["sleeper-1"])
    last = await eventually(finished)
    switched = [(event.machine, event.what) for event in rack.history[earlier_power_events:]]
    assert sorted(event for event in switched if event[1] != "boot") == [
        ("draining", "off"),
        ("sleeper-1", "power-on"),
        ("sleeper-2", "power-on"),
    ]
    assert rack.cordoned() == {"draining", "held-off", "held-drained"}
    for name, hold in HOLDS.items():
        kept, given = node_in(last, name), node_in(before, name)
        assert (kept["hold"], kept["holdUntil"]) == (hold, given["holdUntil"])
    await eventually(lambda: controller.says("backing-off", "BackOff"))

    elapsed = last["savings"]["until"] - before["savings"]["until"]
    assert seconds_added(before, last, "held-off") == pytest.approx(elapsed, abs=0.01)
    assert before["timeline"]
    for name, changes in before["timeline"].items():
        assert last["timeline"][name][: len(changes)] == changes


@pytest.mark.parametrize("commit", RELEASES)
async def test_this_controller_takes_over_in_mid_drain(rack, start_controller, cba, commit):
    await scenario.add_machines(rack)
    await stored_objects.restore(rack, SAMPLES / commit, age_s=60)
    before = await published_status(rack.api)

    controller = await start_controller(scenario.CONFIG)

    await assert_work_carried_on(rack, controller, partial(cba, "cba"), before)
    assert await controller.stop() == 0
    total = (await published_status(rack.api))["savings"]["machineHours"]
    assert await scenario.hours_by_day(rack.api) == pytest.approx(total)


@pytest.mark.parametrize("commit", RELEASES)
def test_every_state_that_a_release_wrote_is_read_whole_and_keeps_its_meaning(commit):
    texts = (SAMPLES / commit / "states.jsonl").read_text().splitlines()
    phases = set()
    for text, old in zip(texts, map(json.loads, texts), strict=True):
        state, history, _ = codec.decode(text)
        written = codec.encode(state, history)
        assert codec.decode(written) == (state, history, 2)
        new, true_cause = flattened(written), old.pop("shedCause", None) or old.get("cause")
        phase = old.pop("suspendPhase", None) or old.get("phase", "on")
        assert new["phase"] == ("down" if phase == "on" and "holdBegun" in old else phase)
        if phase in ("draining", "stopping"):
            assert new.get("cause", "idle") == true_cause
        if phase == "waking":
            assert new["wokenBy"] == true_cause
        told_to_stop = {"bootId", "readyChanged", "notAfter", "resumes"}
        # A release kept these beyond the phase that they were for, and read them nowhere else.
        left_over = {"holdBegun"} if phase != "on" else told_to_stop if "bootId" not in old else set()
        kept = old.keys() - {"version", "phase", "cause", "wokenForRollout"} - left_over
        assert {key: new.get(key) for key in kept} == {key: old[key] for key in kept}, text
        phases.add(phase)
    assert phases == set(Phase) - {Phase.DOWN}
