"""Work is counted in function calls, which no other load on the machine can change."""

import cProfile

import pytest
from msgspec.structs import replace

from benchmarks.scale_queue import QUEUES, cluster, measure
from cba_controller.app.logs import FLOOD, REPORTED_OF_A_FLOOD, PlanLogger
from cba_controller.model import EventReason, Reason
from tests.support.builders import NOW, a_node, a_pod, a_sleeper, a_snapshot
from tests.support.planning import decide, wakes


def calls(queue, scale):
    snapshot = cluster(queue._replace(sleepers=queue.sleepers * scale // 50), 50, 250 * scale)
    profile = cProfile.Profile()
    profile.runcall(measure, snapshot)
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("queue", QUEUES, ids=lambda queue: queue.title)
def test_twice_as_many_more_pods_cost_about_twice_as_many_more_calls(queue):
    short, longer, longest = (calls(queue, scale) for scale in (1, 2, 4))
    assert longest - longer < 2.3 * (longer - short)


def jobs(count, **fields):
    return [a_pod(f"job-{n}", labels={"job-name": f"job-{n}"}, **fields) for n in range(count)]


def test_a_pod_behind_a_queue_that_fits_nowhere_wakes_its_machine_and_is_told():
    queue = [replace(pod, claims=(pod.name,)) for pod in jobs(1000, cpu=5)]
    rack = [a_sleeper("plain"), a_sleeper("gpu", gpus=1)]
    decided = decide(a_snapshot(*rack, pods=[*queue, a_pod("train", gpus=1), a_pod("huge", memory=99)]))

    assert wakes(decided) == ["gpu"]
    assert {decided.pods[pod.key].reason for pod in queue} == {Reason.FITS_NOWHERE}
    told = {event.pod.name: event for event in decided.events}
    assert told["train"].what is EventReason.TRIGGERED_WAKE
    assert "plain: too little memory" in told["huge"].text


def test_a_long_queue_of_mixed_sizes_fills_each_machine_that_it_wakes():
    rack = [a_sleeper(f"s{n}", cpu=8, memory=16 + n % 5) for n in range(400)]
    queue = [a_pod(f"p{n}", cpu=(5, 1, 1, 1)[n % 4]) for n in range(1200)]
    decided = decide(a_snapshot(*rack, pods=queue))

    assert len(wakes(decided)) == 300
    assert {verdict.reason for verdict in decided.pods.values()} == {Reason.MACHINE_ON_ITS_WAY}


def test_a_flood_of_pods_raises_few_events_and_a_newcomer_still_gets_its_own():
    reported, queue = [], jobs(FLOOD + 1, cpu=5)
    logger = PlanLogger(reported.append, dry_run=False)
    for at in (NOW, NOW + 60):
        logger.follow(decide(a_snapshot(a_sleeper(), pods=queue)), at)
    assert len(reported) == REPORTED_OF_A_FLOOD

    logger.follow(decide(a_snapshot(a_sleeper(), pods=[*queue, a_pod("late", cpu=5)])), NOW + 61)
    assert [event.pod.name for event in reported[REPORTED_OF_A_FLOOD:]] == ["late"]


def test_a_pod_that_fits_nowhere_is_not_told_again_for_each_node_that_goes():
    reported = []
    logger = PlanLogger(reported.append, dry_run=False)
    for now, nodes, told in ((0, 3, 1), (60, 2, 1), (700, 1, 2)):
        rack = [a_sleeper("asleep"), *(a_node(f"n{n}") for n in range(nodes))]
        logger.follow(decide(a_snapshot(*rack, pods=[a_pod("huge", memory=99)])), now)
        assert sum(event.what is EventReason.NO_WAKE for event in reported) == told
