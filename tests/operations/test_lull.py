"""A large cluster in which nothing changes is planned less often, and a change is still acted on at once."""

import asyncio
from unittest import mock

import pytest

from cba_controller.app import loop
from tests.support.model.faults import hold
from tests.support.model.scenarios import Scenario, scripted


@pytest.mark.parametrize(("enabled", "plans"), [(None, range(9, 13)), (True, range(38, 42))])
@scripted
async def test_only_the_whole_load_strategy_plans_at_every_poll(enabled, plans):
    with (
        mock.patch.object(loop, "_NODES_PER_SECOND_OF_LULL", 0.01),
        mock.patch.object(loop, "plan_scale_down", wraps=loop.plan_scale_down) as planned,
    ):
        scenario = Scenario(poll_interval=10, unneeded_for=9000, load_average_strategy={"enabled": enabled})
        scenario.add()
        await asyncio.sleep(100)
        planned.reset_mock()
        await asyncio.sleep(400)
        assert planned.call_count in plans
        hold(scenario.world, "a", "off")
        await scenario.until(lambda: scenario.counts["DrainStarted"], within=5, every=0.25)
