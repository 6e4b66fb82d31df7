"""Room counts only where the work could go, and packing overloads no node."""

import pytest

from cba_controller.model import ActionKind, Owner, Readings, Reason, Taint, Toleration
from tests.support.builders import GIB, a_node, a_pod, a_sleeper, a_snapshot
from tests.support.planning import decide, nodes_to, offs, wakes

ROLE = "node-role.kubernetes.io/control-plane"
SERVER = a_node("server", memory=32, managed=False, labels={ROLE: ""}, taints=(Taint(ROLE, "NoSchedule"),))
TOLERANT = {"tolerations": (Toleration(ROLE, "Exists"),)}
POOL = {"pool": "x"}
PACKING = {"packing": {"enabled": True}, "unneeded_for": 600, "min_nodes": 1}


def cluster(shares, *others, needs=None, resource="memory", more_pods=(), **node):
    """Workers of 32 GiB and 4 cores that use these shares, each with one pod that requests little."""
    workers = [a_node(name, memory=32, **node) for name in shares]
    usage = {
        n.name: {resource: int(shares.get(n.name, 0.02) * n.allocatable[resource])}
        for n in (*workers, *others)
    }
    pods = [a_pod(f"on-{name}", name, needs=needs) for name in shares]
    return a_snapshot(*workers, *others, pods=[*pods, *more_pods], readings=Readings(usage=usage))


@pytest.mark.parametrize(
    ("idle", "fields"),
    [
        pytest.param(SERVER, {}, id="a tainted control plane"),
        pytest.param(
            a_node("idle", memory=32, managed=False, taints=(Taint("gpu", "NoSchedule"),)), {}, id="a taint"
        ),
        pytest.param(
            a_node("idle", memory=32, managed=False),
            {"labels": POOL, "needs": {"node_selector": POOL}},
            id="a selector",
        ),
    ],
)
def test_a_node_that_the_work_cannot_use_is_no_room_in_either_direction(idle, fields):
    decided = decide(cluster(dict.fromkeys("abc", 0.8), idle, **fields))
    assert (offs(decided), decided.nodes["a"].reason) == ([], Reason.BUFFER)
    assert "76.8 GiB would pass the 57.6 GiB" in decided.nodes["a"].detail
    sleepers = a_sleeper("tainted", taints=(Taint("other", "NoSchedule"),)), a_sleeper("useful", labels=POOL)
    assert wakes(decide(cluster(dict.fromkeys("ab", 0.97), idle, *sleepers, **fields))) == ["useful"]


def test_a_control_plane_is_room_for_work_that_tolerates_it():
    assert len(offs(decide(cluster(dict.fromkeys("abc", 0.8), SERVER, needs=TOLERANT)))) == 1
    assert wakes(decide(cluster(dict.fromkeys("ab", 0.97), SERVER, a_sleeper(), needs=TOLERANT))) == []


def test_one_small_pod_that_tolerates_the_control_plane_does_not_make_it_room_for_the_rest():
    dns = [a_pod(f"dns-{name}", name, cpu=1, memory=1, needs=TOLERANT) for name in "abc"]
    assert offs(decide(cluster(dict.fromkeys("abc", 0.8), SERVER, more_pods=dns))) == []


def test_a_machine_that_was_woken_for_a_full_pool_stays_and_one_outside_the_pool_does_not():
    idle = (
        a_node("woken", memory=32, labels=POOL),
        a_node("outside", memory=32),
        a_node("kept", managed=False),
    )
    full = cluster(dict.fromkeys("ab", 0.97), *idle, labels=POOL, needs={"node_selector": POOL})
    decided = decide(full, max_concurrent_power_offs=9)
    assert (offs(decided), decided.nodes["woken"].reason) == (["outside"], Reason.BUFFER)


def test_what_an_empty_nodes_own_system_uses_goes_off_with_it():
    snapshot = a_snapshot(
        a_node("small", memory=8, managed=False),
        a_node("large", memory=512),
        readings=Readings(usage={"small": {"memory": 4 * GIB}, "large": {"memory": 10 * GIB}}),
    )
    assert offs(decide(snapshot)) == ["large"]


def tainted(snapshot, **settings):
    return nodes_to(ActionKind.TAINT, decide(snapshot, **PACKING | settings))


@pytest.mark.parametrize("resource", ["memory", "cpu"])
def test_no_taint_is_put_on_a_node_that_live_usage_will_not_let_go(resource):
    assert tainted(cluster(dict.fromkeys("abc", 0.85), SERVER, resource=resource)) == []
    assert tainted(cluster(dict.fromkeys("abc", 0.5), SERVER, resource=resource)) == ["a"]
    assert tainted(cluster(dict.fromkeys("abc", 0.1), SERVER, resource=resource)) == ["a", "b"]


def test_a_taint_lifts_when_live_usage_rises_or_cannot_be_read():
    surplus = {"taints": (Taint("cba.dev/surplus", "PreferNoSchedule"),)}
    busy = cluster({"a": 0.85}, a_node("b", memory=4, managed=False), **surplus)
    failing = a_snapshot(a_node("a", **surplus), a_node("b"), readings=Readings(usage_error="503"))
    for snapshot in (busy, failing):
        assert nodes_to(ActionKind.UNTAINT, decide(snapshot, **PACKING | {"min_nodes": 0})) == ["a"]


def test_new_pods_are_not_herded_onto_a_full_node():
    shares = {"a": 0.05, "b": 0.05, "full": 0.97}
    assert tainted(cluster(shares)) == []
    # The scheduler avoids a node that also requests much.
    large = a_pod("large", "full", cpu=3, owner=Owner("Job", "large"))
    assert tainted(cluster(shares, more_pods=[large])) == ["a"]


def test_requests_that_only_fit_a_tainted_nodes_room_put_no_taint():
    pods = [a_pod(f"on-{name}", name, cpu=3) for name in "ab"]
    gpu = a_node("gpu", cpu=64, managed=False, taints=(Taint("gpu", "NoSchedule"),))
    assert tainted(a_snapshot(a_node("a"), a_node("b"), gpu, pods=pods)) == []


@pytest.mark.parametrize(
    ("cpu", "restarts", "taints"), [(3, "Never", ["a"]), (0.1, "Never", []), (3, "Always", [])]
)
def test_a_busy_node_is_tainted_only_if_its_load_is_requested_work_that_ends(cpu, restarts, taints):
    pods = [a_pod("work", "a", cpu=cpu, restart_policy=restarts)]
    snapshot = a_snapshot(a_node("a"), a_node("b", managed=False), pods=pods, loads={"a": 0.8})
    assert tainted(snapshot, min_nodes=0) == taints
