"""A ceiling that changes while a drain or a wake is under way."""

import asyncio

from msgspec.structs import replace

from cba_controller.model import Limit
from tests.support.model.faults import hold, limit
from tests.support.model.ports import Fault
from tests.support.model.scenarios import Scenario, scripted


@scripted
async def test_a_drain_is_called_off_without_a_back_off_when_the_limit_is_lifted():
    scenario = Scenario(min_nodes=2)
    scenario.add()
    scenario.world.grace = 20
    scenario.world.add_pod(node="a")
    limit(scenario.world, 1)
    await scenario.sees("evicted")

    limit(scenario.world, None)

    assert "no ceiling" in await scenario.sees("CalledOff")
    assert (scenario.serves(), scenario.counts["shutdown"], scenario.state().get("failure")) == (
        True,
        0,
        None,
    )


@scripted
async def test_a_wake_that_was_recorded_unheard_does_not_add_to_the_one_that_took_its_place():
    scenario = Scenario(max_concurrent_power_offs=2)
    machines = [scenario.add(name) for name in "ab"]
    await scenario.sees("PoweredOff", 2)
    limit(scenario.world, 2)
    await asyncio.sleep(30)
    scenario.controllers.leader.cache.hold("nodes", 20)
    scenario.at("write waking", Fault.LOST_REPLY)

    scenario.world.scale(12)

    await scenario.sees("Woke")
    await asyncio.sleep(200)
    assert sum(machine.powered for machine in machines) == 1


def force_off(world, *names):
    order = Limit(0, forced_nodes=frozenset(names))
    world.edit_state(lambda state: replace(state, limit=order))


@scripted
async def test_force_takes_a_drained_node_without_uncordoning_it():
    scenario = Scenario(unneeded_for=10**6)
    scenario.add()
    hold(scenario.world, "a", "drain")
    await scenario.sees("Drained")
    force_off(scenario.world, "a")
    await scenario.sees("PoweredOff")
    assert not scenario.counts["now on"]


@scripted
async def test_under_force_a_machine_that_refuses_is_tried_again_soon_and_lets_the_others_go():
    scenario = Scenario(unneeded_for=10**6, backoff={"initial": 3600, "maximum": 3600})
    scenario.add("a").on_shutdown = "refuse"
    scenario.add("b")
    force_off(scenario.world, "a", "b")
    await scenario.sees("PowerOffFailed")
    scenario.world.oracle.facts["a"].spared_until = 0
    await scenario.reaches("off", "b")
    scenario.world.machines["a"].on_shutdown = "stop"
    await scenario.reaches("off", "a")
    assert scenario.time_of("PoweredOff") < 600
