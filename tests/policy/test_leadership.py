"""A leader that keeps its own node on hands over to a standby."""

import pytest

from cba_controller.model import Owner, Phase
from tests.support.builders import HOUR, NOW, a_node, a_pod, a_sleeper, a_snapshot
from tests.support.planning import decide

SERVER = a_node("other", labels={"node-role.kubernetes.io/control-plane": ""})
JOB = {"owner": Owner("Job", "train")}


def heir(other, *more, pods=(), own="own", standby="other", unneeded_for=600, **fields):
    nodes = a_node("own", cpu=16), other, *more
    snapshot = a_snapshot(*nodes, pods=pods, own_node=own, standby_nodes=frozenset({standby}), **fields)
    return decide(snapshot, unneeded_for=unneeded_for).heir


@pytest.mark.parametrize("other", [SERVER, a_node("other", managed=False), a_node("other", cpu=4)])
def test_the_lead_moves_to_a_node_that_never_sleeps_or_costs_less_and_stays_there(other):
    assert heir(other) == "other"
    assert heir(other, own="other", standby="own") == ""


def test_the_lead_follows_work_only_after_the_timers_have_had_their_time():
    other, job = a_node("other", cpu=16), a_pod("train", "other", **JOB)
    assert [heir(other), heir(other, pods=[job]), heir(other, pods=[job], unneeded_for=HOUR)] == [
        "",
        "other",
        "",
    ]
    assert heir(other, pods=[job, a_pod("also", "own", **JOB)]) == ""


def test_the_lead_stays_where_a_handover_could_do_harm():
    stopping = a_sleeper(state={"phase": Phase.STOPPING, "not_after": NOW + 9})
    assert heir(SERVER, stopping) == heir(SERVER, stale="a watch is behind") == ""
    assert heir(a_node("other", managed=False, ready=False)) == heir(SERVER, standby="deleted") == ""
