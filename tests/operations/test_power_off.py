import asyncio

import pytest

from tests.support.model.faults import cordon, hold
from tests.support.model.machines import MASTER
from tests.support.model.ports import Fault
from tests.support.model.scenarios import Scenario, scripted
from tests.support.model.world import JOB, Owner

STEPS = ("inspect", "write state", "write draining", "evict", "write stopping", "shutdown", "write off")


def with_no_fence():
    """As on a cluster without the policy, where the last look alone protects a pod."""
    scenario = Scenario()
    scenario.world.has_fence = False
    return scenario


def with_a_pod(**settings):
    """A machine `a` that is not needed, with a pod that the master can take."""
    scenario = Scenario(**settings)
    machine = scenario.add()
    scenario.world.volume_share = 1
    scenario.world.scale(2)
    cordon(scenario.world, "a")
    scenario.world.later(2, cordon, scenario.world, "a", False)
    return scenario, machine


@scripted
async def test_an_idle_node_is_drained_and_goes_off_once_its_pod_and_volume_have_left():
    scenario, machine = with_a_pod()
    scenario.world.grace, scenario.world.detach_time = 20, 15
    await scenario.reaches("off")
    assert not machine.powered
    assert scenario.time_of("shutdown") >= scenario.time_of("evicted") + 35
    assert scenario.time_of("now off") >= scenario.time_of("stopped by us") + machine.linger
    assert len(scenario.world.workload_on("master")) == 2
    await scenario.until(lambda: not scenario.world.state.slots, within=2)


@pytest.mark.parametrize("fault", list(Fault))
@pytest.mark.parametrize("step", STEPS)
@scripted
async def test_it_goes_off_in_the_end_whatever_befalls_one_call(step, fault):
    scenario, machine = with_a_pod()
    scenario.at(step, fault, 25)
    await scenario.until(lambda: scenario.phase() == "off" and not scenario.world.state.slots, every=5)
    assert not machine.powered


@scripted
async def test_a_budget_that_closes_ends_the_drain_and_is_named():
    scenario, _ = with_a_pod()
    scenario.at("evict", then=lambda: scenario.world.spend_budget(True))
    assert "budget web" in await scenario.sees("DrainFailed")
    assert scenario.serves()
    assert scenario.state()["backoffUntil"] > scenario.world.now


@pytest.mark.parametrize(
    ("event", "words"),
    [
        pytest.param(lambda world: world.add_pod(JOB, "a"), "arrived", id="a pod arrives"),
        pytest.param(lambda world: cordon(world, "a", False), "uncordoned", id="a person uncordons it"),
        pytest.param(lambda world: hold(world, "a", "on"), "held on", id="it is held on"),
        pytest.param(lambda world: world.edit_node("a", labels={MASTER: ""}), "control-plane", id="promoted"),
        pytest.param(lambda world: world.caches[0].hold("pods", 60, noticed=True), "out of date", id="stale"),
    ],
)
@scripted
async def test_the_last_look_calls_it_off(event, words):
    scenario = with_no_fence()
    scenario.add()
    scenario.at("read pods", when=lambda: scenario.phase() == "stopping", then=lambda: event(scenario.world))
    assert words in await scenario.sees("CalledOff")
    assert scenario.serves()
    assert not scenario.counts["shutdown"]


@scripted
async def test_the_last_look_knows_the_load_of_a_node_that_the_mark_took_out_of_the_poll():
    scenario = Scenario(load_average_strategy={"enabled": True})
    scenario.add()
    scenario.at("write stopping", then=lambda: scenario.controllers.leader.loads.pop("a"))
    await scenario.reaches("off")
    assert not scenario.counts["CalledOff"]


@scripted
async def test_the_last_look_sees_the_volume_of_a_pod_that_came_and_went_during_it():
    scenario = with_no_fence()
    scenario.add()

    def visit():
        scenario.world.add_pod(Owner("ReplicaSet", "pinned"), "a", volume=True, lasts=0.03)

    scenario.at("read pods", when=lambda: scenario.phase() == "stopping", then=visit)
    await scenario.until(lambda: scenario.counts["CalledOff"] or scenario.counts["shutdown"])
    assert "still attached" in await scenario.sees("CalledOff")


@pytest.mark.parametrize(
    ("fault", "words"), [("ignore", "still running"), ("refuse", "refused"), ("bounce", "straight back on")]
)
@scripted
async def test_a_machine_that_does_not_stay_off_returns_to_service_and_is_spared(fault, words):
    scenario = Scenario()
    scenario.add(on_shutdown=fault)
    assert words in await scenario.sees("PowerOffFailed")
    await asyncio.sleep(190)
    assert scenario.serves()
    assert scenario.counts["shutdown"] == 1


@scripted
async def test_a_machine_that_was_already_rebooting_gets_no_pods_while_our_request_may_reach_it():
    scenario = Scenario()
    machine = scenario.add("a", "original", boot_time=10)
    scenario.at("write stopping", then=machine.restart)
    scenario.at("shutdown", Fault.LATE, 18)
    await scenario.until(lambda: machine.stopping, every=0.25)
    assert scenario.node().cordoned
    await scenario.reaches("off")


@scripted
async def test_a_dead_machine_whose_ready_outlasts_the_timeout_is_not_given_pods():
    scenario = Scenario(shutdown_timeout=30)
    scenario.add(linger=50)
    await scenario.reaches("off")
    assert not scenario.counts["now on"]


@scripted
async def test_a_shutdown_that_takes_effect_after_the_timeout_is_marked_off_again():
    scenario = Scenario()
    scenario.add("a", "original", stop_time=150)
    await scenario.sees("PowerOffFailed")
    assert "took effect late" in await scenario.sees("PoweredOff")


@pytest.mark.parametrize("partitions", [[30], [110], [30, 110]])
@scripted
async def test_a_slow_shutdown_is_not_forgotten_when_the_node_is_out_of_reach_for_a_moment(partitions):
    scenario = Scenario(boot_cooldown=3600)
    machine = scenario.add("a", "original", stop_time=200)
    await scenario.sees("shutdown")
    for moment in partitions:
        scenario.world.later(moment, machine.disconnect, 20)
    await scenario.sees("stopped by us")
    assert scenario.phase() == "on"
    await scenario.reaches("off")


@scripted
async def test_a_slow_shutdown_is_not_forgotten_when_another_drain_begins():
    scenario = Scenario()
    scenario.add("a", "original", stop_time=110, linger=1)
    await scenario.sees("PowerOffFailed")
    scenario.world.grace = 40
    scenario.world.add_pod(Owner("ReplicaSet", "pinned"), "a")
    hold(scenario.world, "a", "cycle")
    await scenario.sees("CalledOff")
    await scenario.sees("PoweredOff")


@scripted
async def test_a_node_that_crashes_after_a_refused_shutdown_is_not_passed_off_as_asleep():
    scenario = Scenario()
    machine = scenario.add(on_shutdown="refuse")
    await scenario.sees("PowerOffFailed")
    machine.stop("others")
    await asyncio.sleep(120)
    assert scenario.phase() == "on"


@scripted
async def test_a_relay_that_may_still_be_shutting_down_is_not_relied_on():
    scenario = Scenario()
    scenario.master.relay = False
    scenario.add("a", "original", relay=True, stop_time=200)
    other = scenario.add("b", relay=True)
    await asyncio.sleep(600)
    assert scenario.phase("a") == "off"
    assert other.running


@scripted
async def test_a_hung_machine_is_set_aside_or_by_opt_in_has_its_power_cut():
    scenario = Scenario(max_concurrent_power_offs=2)
    hung, cut = (
        scenario.add("a", "bmc", on_shutdown="hang"),
        scenario.add("b", "bmc", on_shutdown="hang", hard_off=True),
    )
    await scenario.reaches("failed", "a")
    await scenario.reaches("off", "b")
    assert (hung.powered, cut.powered) == (True, False)
    assert "still has power" in scenario.state("a")["failure"]


@pytest.mark.parametrize(
    "event",
    [
        pytest.param(lambda world: hold(world, "a", "on"), id="held on"),
        pytest.param(lambda world: world.edit_node("a", labels={MASTER: ""}), id="promoted"),
        pytest.param(lambda world: world.add_pod(JOB, "a"), id="a pod arrives"),
    ],
)
@scripted
async def test_a_hard_off_has_a_last_look_of_its_own(event):
    scenario = with_no_fence()
    machine = scenario.add("a", "bmc", on_shutdown="ignore", hard_off=True)
    await scenario.sees("ignored")
    event(scenario.world)
    await scenario.sees("PowerOffFailed")
    assert machine.running


@scripted
async def test_an_old_leader_that_was_paused_after_its_last_look_sends_nothing():
    scenario = Scenario()
    scenario.add("a", "original")
    looks = iter((False, True))
    scenario.at(
        "read pods", Fault.PAUSE_AFTER, 15, when=lambda: scenario.phase() == "stopping" and next(looks)
    )
    await scenario.sees("PowerOffFailed")
    assert scenario.counts["old leader fenced"]
    assert not scenario.counts["shutdown"]


@scripted
async def test_a_slot_stays_taken_while_the_cache_has_yet_to_show_its_cordon():
    scenario = Scenario(unneeded_for=20)
    scenario.add("a")
    scenario.add("b")

    def lag():
        scenario.controllers.standby.cache.hold("nodes", 24)

    scenario.at("write draining", Fault.CRASH_AFTER, then=lag)
    await scenario.sees("elected", 2)
    await asyncio.sleep(8)
    assert scenario.world.state.slots == ("a",)
    assert scenario.serves("b")


@scripted
async def test_a_drain_that_only_a_lagging_cache_still_shows_is_not_begun_again():
    scenario = Scenario(unneeded_for=500)
    scenario.add()

    def undo_unseen():
        scenario.controllers.standby.cache.hold("nodes", 24)
        scenario.world.edit_node("a", annotations={"cba.dev/state": None}, cordoned=False)

    scenario.at("read attachments", Fault.CRASH_BEFORE, then=undo_unseen)
    await scenario.sees("elected", 2)
    await asyncio.sleep(100)
    assert scenario.counts["DrainStarted"] == 1


@scripted
async def test_a_node_held_drained_stays_on_and_returns_with_the_hold():
    scenario, machine = with_a_pod(unneeded_for=3600)
    hold(scenario.world, "a", "drain")
    await scenario.reaches("drained")
    assert machine.running
    assert not scenario.world.workload_on("a")
    hold(scenario.world, "a", None)
    await scenario.until(scenario.serves)
