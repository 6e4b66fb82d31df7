"""A suspend and its resume, where the boot ID stays the same and Ready proves nothing."""

import asyncio

import pytest

from tests.support.model.faults import ask_replacement, hold
from tests.support.model.ports import Fault
from tests.support.model.scenarios import Scenario, scripted
from tests.support.model.world import SUSPEND_FAILED


async def a_suspended_machine(settings=None, **fields):
    scenario = Scenario(**settings or {})
    machine = scenario.add(suspends=True, **fields)
    await scenario.reaches("off")
    return scenario, machine


@scripted
async def test_it_is_suspended_woken_and_back_while_its_node_stays_ready():
    scenario, machine = await a_suspended_machine()
    assert machine.suspended
    hold(scenario.world, "a", "on")
    await scenario.until(scenario.serves, within=15)
    assert (machine.resumes, machine.boot, scenario.counts["not Ready"]) == (1, 1, 0)
    assert not scenario.node().taints


@scripted
async def test_a_packet_that_comes_before_the_machine_is_down_is_sent_again():
    scenario, machine = await a_suspended_machine(stop_time=40, agent_answers=False, linger=1000)
    hold(scenario.world, "a", "on")
    await scenario.sees("Waking")
    assert machine.running
    await scenario.sees("resumed while Ready")
    await asyncio.sleep(30)
    assert scenario.node().cordoned
    machine.agent_answers = True
    await scenario.until(scenario.serves, within=10)


@scripted
async def test_a_ready_that_never_ends_neither_returns_it_nor_keeps_it_from_waking():
    scenario, _ = await a_suspended_machine(linger=10**6)
    await asyncio.sleep(2 * 3600)
    assert scenario.node().cordoned
    hold(scenario.world, "a", "on")
    await scenario.until(scenario.serves, within=60)


@pytest.mark.parametrize("after", [1, 200])
@scripted
async def test_one_that_is_resumed_by_hand_returns_to_service(after):
    scenario, machine = await a_suspended_machine({"boot_cooldown": 600})
    await asyncio.sleep(after)
    machine.start()
    await scenario.until(scenario.serves, within=70)
    assert "wakes" not in scenario.state()


@scripted
async def test_one_that_loses_power_comes_back_in_a_new_boot_and_suspends_again():
    scenario, machine = await a_suspended_machine()
    machine.stop("others")
    hold(scenario.world, "a", "on")
    await scenario.until(scenario.serves)
    assert (machine.boot, scenario.node().boot_id) == (2, machine.boot_id)
    hold(scenario.world, "a", None)
    await scenario.sees("suspend", times=2)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("refuse", "was refused"), ("ignore", "still running"), ("bounce", "resumed straight after")],
)
@scripted
async def test_one_that_cannot_suspend_is_powered_off_until_its_mark_is_removed(fault, cause):
    scenario = Scenario()
    machine = scenario.add(suspends=True, on_shutdown=fault, stop_time=1, resume_time=1)
    await scenario.sees("PowerOffFailed")
    assert scenario.serves()
    assert cause in scenario.node().annotations[SUSPEND_FAILED]
    machine.on_shutdown = "stop"
    await scenario.reaches("off")
    assert (scenario.counts["suspend"], scenario.counts["shutdown"]) == (1, 1)

    scenario.world.edit_node("a", annotations={SUSPEND_FAILED: None})
    hold(scenario.world, "a", "cycle")
    await scenario.sees("suspend", times=2)


@scripted
async def test_a_request_that_was_lost_is_not_held_against_the_machine():
    scenario = Scenario()
    scenario.add(suspends=True)
    scenario.at("suspend", Fault.DROPPED)
    await scenario.sees("PowerOffFailed")
    await scenario.reaches("off")
    assert not scenario.counts["shutdown"]


@scripted
async def test_one_that_resumes_without_its_network_is_powered_off_once_it_has_been_restarted():
    scenario = Scenario(verify_wake=True)
    machine = scenario.add(suspends=True, network_resumes=False)
    assert "did not come back from its suspend" in await scenario.sees("WakeFailed")
    machine.restart()
    await scenario.sees("Woke")
    assert (scenario.counts["suspend"], scenario.counts["shutdown"]) == (1, 1)


@scripted
async def test_one_that_ignores_the_packet_but_resumes_by_hand_stays_on():
    scenario = Scenario(verify_wake=True)
    machine = scenario.add(suspends=True, starts=False)
    await scenario.sees("WakeFailed")
    machine.start()
    await asyncio.sleep(3600)
    assert (scenario.serves(), scenario.counts["suspend"], scenario.counts["shutdown"]) == (True, 1, 0)


@scripted
async def test_verify_wake_tests_the_first_suspend_of_a_machine_that_is_proven_from_off():
    scenario = Scenario(verify_wake=True)
    machine = scenario.add()
    await scenario.sees("Waking")
    machine.suspends = True
    await scenario.sees("suspend", times=2)
    await asyncio.sleep(600)
    assert (machine.resumes, machine.suspended) == (1, True)


@scripted
async def test_a_resume_does_not_count_as_the_reboot_that_was_asked_for():
    scenario, machine = await a_suspended_machine({"boot_cooldown": 600})
    ask_replacement(scenario.world, "a")
    await scenario.sees("Replaced")
    assert machine.boot == 2


@pytest.mark.parametrize("crash", [Fault.CRASH_BEFORE, Fault.CRASH_AFTER])
@pytest.mark.parametrize(
    "call", ["write stopping", "suspend", "ask host", "write off", "write waking", "power on", "write on"]
)
@scripted
async def test_the_next_leader_finishes_a_cycle_after_a_crash_at(call, crash):
    scenario = Scenario(verify_wake=True, boot_cooldown=10**4)
    machine = scenario.add(suspends=True, linger=200)
    scenario.at(call, crash)
    await scenario.until(lambda: machine.resumes and scenario.state().get("wakes"))
    assert (machine.boot, SUSPEND_FAILED in scenario.node().annotations) == (1, False)
