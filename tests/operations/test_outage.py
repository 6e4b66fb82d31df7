"""After an outage of the API server, kubelets get time to report."""

import math
from types import SimpleNamespace

from cba_controller.app.outage import GRACE, OutageGrace
from cba_controller.model import Taint
from tests.support.builders import NOW, a_node, a_sleeper, a_snapshot
from tests.support.planning import decide, wakes

SILENT = {
    "ready": False,
    "unreachable": True,
    "taints": (Taint("node.kubernetes.io/unreachable", "NoSchedule"),),
}


def watching(*nodes, failed_at):
    world = SimpleNamespace(snapshot=a_snapshot(*nodes), at=0, failed_at=failed_at)
    clock = SimpleNamespace(now=lambda: NOW + world.at, monotonic=lambda: world.at)
    return world, OutageGrace(lambda: world.snapshot, lambda: world.failed_at, clock).snapshot


def test_a_node_that_falls_silent_after_an_outage_gets_one_grace_however_often_calls_fail():
    world, seen = watching(
        a_node("a", ready_changed=NOW, **SILENT), a_sleeper(unreachable=True), failed_at=-2
    )
    assert (seen().nodes["a"].ready, seen().nodes["s1"].ready, bool(seen().stale)) == (True, False, True)
    assert wakes(decide(seen(), min_nodes=1)) == []
    world.at = world.failed_at = GRACE
    assert (seen().stale, wakes(decide(seen(), min_nodes=1))) == ("", ["s1"])


def test_a_node_that_died_with_no_outage_or_before_one_is_believed_dead():
    world, seen = watching(a_node("a", ready_changed=NOW, **SILENT), failed_at=-math.inf)
    assert not seen().nodes["a"].ready
    world.failed_at, world.snapshot = (
        0,
        a_snapshot(*world.snapshot.nodes.values(), a_node("long dead", **SILENT)),
    )
    assert seen() == world.snapshot
