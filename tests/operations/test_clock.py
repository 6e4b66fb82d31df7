"""A wall clock that steps, or that was wrong under an earlier leader, changes no outcome."""

import asyncio
import itertools

import pytest

from tests.support.builders import NOW
from tests.support.model.faults import hold
from tests.support.model.ports import Fault, Ports
from tests.support.model.scenarios import Scenario, scripted

STEPS = pytest.mark.parametrize("step", [600, -600, 86400])


@STEPS
@pytest.mark.parametrize("moment", ["DrainStarted", "shutdown", "not Ready"])
@scripted
async def test_a_slow_shutdown_is_waited_out(moment, step):
    scenario = Scenario()
    scenario.add("a", "original", stop_time=30)
    await scenario.sees(moment)
    scenario.controllers.step_clock(step)
    await scenario.until(lambda: scenario.phase() == "off", within=100)
    assert not scenario.counts["now on"]


@scripted
async def test_so_it_is_if_the_step_comes_while_the_request_is_on_its_way():
    scenario = Scenario()
    scenario.add("a", "original", stop_time=30)
    scenario.at("shutdown", then=lambda: scenario.controllers.step_clock(600))
    await scenario.until(lambda: scenario.phase() == "off", within=100)
    assert not scenario.counts["now on"]


@pytest.mark.parametrize("step", [-30, -600])
@scripted
async def test_a_step_back_gives_no_request_a_longer_life(step):
    scenario = Scenario()
    scenario.add()
    scenario.at(
        "read pods",
        when=lambda: scenario.phase() == "stopping",
        then=lambda: scenario.controllers.step_clock(step),
    )
    await scenario.reaches("off")
    (request,) = scenario.world.oracle.facts["a"].requests
    assert request.not_after - NOW - scenario.time_of("shutdown") <= 20


@scripted
async def test_a_slow_shutdown_is_waited_out_by_a_new_leader_whose_clock_is_ahead():
    scenario = Scenario()
    scenario.add("a", "original", stop_time=60)
    scenario.controllers.standby.clock_error = 600
    scenario.at("shutdown", Fault.CRASH_AFTER)
    await scenario.reaches("off")
    assert not scenario.counts["now on"]


@STEPS
@scripted
async def test_a_boot_gets_its_whole_time(step):
    scenario = Scenario()
    scenario.add(boot_time=80)
    await scenario.reaches("off")
    hold(scenario.world, "a", "on")
    await scenario.sees("started")
    scenario.controllers.step_clock(step)
    await scenario.until(scenario.serves, within=90)
    assert not scenario.counts["WakeFailed"]


@STEPS
@pytest.mark.parametrize(
    ("settings", "machine", "after"),
    [
        pytest.param({"unneeded_for": 200}, {}, "elected", id="unneededFor"),
        pytest.param({"boot_cooldown": 200}, {}, "Woke", id="bootCooldown"),
        pytest.param({"cooldown": 200}, {}, "Woke", id="cooldown"),
        pytest.param({}, {"on_shutdown": "refuse"}, "PowerOffFailed", id="back-off"),
    ],
)
@scripted
async def test_a_timer_runs_neither_longer_nor_shorter(settings, machine, after, step):
    scenario = Scenario(**settings)
    scenario.add(**machine)
    if after == "Woke":
        await scenario.reaches("off")
        hold(scenario.world, "a", "on")
        await scenario.reaches("waking")
        hold(scenario.world, "a", None)
    await scenario.sees(after)
    drains = scenario.counts["DrainStarted"]
    await asyncio.sleep(50)
    scenario.controllers.step_clock(step)
    await asyncio.sleep(145)
    assert scenario.counts["DrainStarted"] == drains
    await scenario.until(lambda: scenario.counts["DrainStarted"] > drains, within=15)


@pytest.mark.parametrize("step", [600, -600])
@pytest.mark.parametrize("reading", range(30))
@scripted
async def test_the_idle_timer_ends_on_time_if_the_step_comes_in_the_middle_of_a_plan(
    monkeypatch, reading, step
):
    """The step follows each reading of the clock in turn, through more than a whole round of the loop."""
    scenario, readings, read_clock = Scenario(unneeded_for=200), itertools.count(), Ports.now

    def read_and_then_step(ports):
        now = read_clock(ports)
        if next(readings) == reading:
            scenario.controllers.step_clock(step)
        return now

    scenario.add()
    await asyncio.sleep(50)
    monkeypatch.setattr(Ports, "now", read_and_then_step)
    await asyncio.sleep(145)
    assert (scenario.counts["clock steps"], scenario.counts["DrainStarted"]) == (1, 0)
    await scenario.until(lambda: scenario.counts["DrainStarted"], within=15)


@STEPS
@scripted
async def test_nor_does_a_back_off_if_the_step_comes_while_it_is_being_stored(step):
    scenario = Scenario()
    scenario.add(on_shutdown="refuse")
    scenario.at(
        "write on",
        when=lambda: scenario.counts["shutdown"],
        then=lambda: scenario.controllers.step_clock(step),
    )
    await scenario.sees("PowerOffFailed")
    assert scenario.counts["clock steps"] == 1
    await asyncio.sleep(195)
    assert scenario.counts["DrainStarted"] == 1
    await scenario.until(lambda: scenario.counts["DrainStarted"] > 1, within=15)


@scripted
async def test_times_stored_by_a_clock_that_ran_fast_hold_nothing_back():
    scenario = Scenario(wake={"stagger": 600}, verify_wake=True)
    scenario.controllers.step_clock(7200)
    scenario.add()
    await scenario.sees("PoweredOff", 2)
    scenario.controllers.leader.lose_lease(0)
    await scenario.sees("elected", 2)
    hold(scenario.world, "a", "on")
    await scenario.until(scenario.serves, within=40)
