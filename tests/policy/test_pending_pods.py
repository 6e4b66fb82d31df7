import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from cba_controller.lifecycle import transitions
from cba_controller.model import (
    Action,
    ActionKind,
    ClusterState,
    DaemonSet,
    DrainTrigger,
    EventReason,
    Owner,
    Phase,
    Reason,
    Taint,
    WakeTrigger,
)
from tests.support.builders import GPU, HOUR, NOW, a_config, a_node, a_pod, a_sleeper, a_snapshot
from tests.support.planning import decide, offs, wakes

RACK = [a_sleeper(f"s{i}", off_for=(9 - i) * HOUR) for i in range(5)]
GPU_BOX = a_sleeper("gpu", cpu=64, gpus=2, off_for=99 * HOUR)


def pods(*cpus, **fields):
    return [a_pod(f"p{i}", cpu=cpu, **fields) for i, cpu in enumerate(cpus)]


def under_way(decided):
    return {name: Action(ActionKind.WAKE, name) for name in wakes(decided)}


def came_up(sleeper, **fields):
    node = transitions.waking(sleeper, NOW, WakeTrigger.PENDING_PODS).applied_to(sleeper)
    node = replace(node, boot_id="next")
    return replace(
        transitions.booted(node, NOW + 60, a_config()).applied_to(node), ready=True, taints=(), **fields
    )


def test_a_burst_wakes_the_fewest_at_once_whatever_the_cooldown():
    snapshot = a_snapshot(*RACK, pods=pods(1, 1, 1, 3, 3, 3), state=ClusterState(1, last_power_change=NOW))
    assert wakes(decide(snapshot, cooldown=300)) == ["s0", "s1", "s2"]


def test_one_large_machine_beats_several_small_ones():
    assert wakes(decide(a_snapshot(*RACK, a_sleeper("large", cpu=16), pods=pods(3, 3, 3)))) == ["large"]


@pytest.mark.parametrize(
    ("waiting", "woken"),
    [
        pytest.param(pods(3, 3), ["s0", "s1"], id="plain pods take plain machines"),
        pytest.param(pods(32), ["gpu"], id="unless none would serve"),
        pytest.param([*pods(3), a_pod("train", gpus=1)], ["gpu"], id="or the GPU machine comes up anyway"),
    ],
)
def test_gpu_machines_are_spared(waiting, woken):
    assert wakes(decide(a_snapshot(*RACK, GPU_BOX, pods=waiting))) == woken


def test_the_daemon_set_pods_that_a_machine_will_run_count():
    daemon = DaemonSet("default", "logs", "u", a_pod("logs", cpu=1, owner=Owner("DaemonSet", "logs", "u")))
    assert len(wakes(decide(a_snapshot(*RACK, pods=pods(2, 2), daemon_sets=(daemon,))))) == 2


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"cpu": 5}, Reason.FITS_NOWHERE),
        ({"needs": {"node_selector": {"disk": "ssd"}}}, Reason.FITS_NOWHERE),
        ({"gated": True, "unschedulable": False}, Reason.GATED),
        ({"owner": Owner("DaemonSet", "logs")}, Reason.DAEMON_SET_POD),
        ({"priority": -11}, Reason.LOW_PRIORITY),
        ({"cpu": 5, "needs": {"unmodelled": "a new rule"}}, Reason.FITS_NOWHERE),
    ],
)
def test_these_wake_nothing_and_are_told_why(fields, reason):
    decided = decide(a_snapshot(*RACK, pods=[a_pod(**fields)]))
    assert (wakes(decided), decided.pods["default/p1"].reason) == ([], reason)
    assert [(event.what, event.pod.name) for event in decided.events] == [(EventReason.NO_WAKE, "p1")]


def test_a_pod_that_the_scheduler_has_yet_to_try_or_that_has_room_wakes_nothing():
    assert wakes(decide(a_snapshot(*RACK, pods=[a_pod(unschedulable=False)]))) == []
    assert wakes(decide(a_snapshot(a_node(), *RACK, pods=[a_pod()]))) == []


def test_capacity_is_remembered_until_the_devices_show():
    remembered = {**a_node().allocatable, GPU: 1}
    first, second = (a_sleeper(name, state={"capacity": remembered}) for name in "ab")
    waiting = [a_pod(gpus=1)]
    decided = decide(a_snapshot(first, second, pods=waiting))
    assert wakes(decided) == ["a"]
    without_gpu = a_snapshot(came_up(first), second, pods=waiting)
    decided = decide(without_gpu, at=NOW + 300, after=decided)
    assert (wakes(decided), offs(decided)) == ([], [])
    assert decided.pods["default/p1"].reason is Reason.MACHINE_ON_ITS_WAY
    decided = decide(without_gpu, at=NOW + 700, after=decided)
    assert (wakes(decided), decided.pods["default/p1"].reason) == ([], Reason.ALREADY_WOKEN)
    assert wakes(decide(without_gpu, at=NOW + 60 + HOUR, after=decided)) == ["b"]


def test_a_machine_that_changes_while_it_boots_does_not_wake_the_next():
    decided = decide(a_snapshot(*RACK, pods=pods(3)))
    tainted = replace(RACK[0], taints=(Taint("broken", "NoSchedule"),))
    later = decide(a_snapshot(tainted, *RACK[1:], pods=pods(3), running=under_way(decided)), after=decided)
    assert (wakes(later), later.pods["default/p0"].reason) == ([], Reason.ALREADY_WOKEN)


def test_a_pod_whose_room_was_taken_gets_another_machine():
    decided = decide(a_snapshot(*RACK, pods=pods(3)))
    taken = a_snapshot(came_up(RACK[0]), *RACK[1:], pods=[*pods(3), a_pod("thief", "s0", cpu=3)])
    assert wakes(decide(taken, at=NOW + 61, after=decided)) == ["s1"]


def crashed(sleeper):
    return replace(came_up(sleeper), ready=False, taints=sleeper.taints)


def drained(sleeper, trigger):
    node = came_up(sleeper)
    return transitions.draining(node, NOW + 61, trigger, test_wake=False, learned={}).applied_to(node)


@pytest.mark.parametrize(
    "left",
    [
        pytest.param([crashed(RACK[0])], id="NotReady"),
        pytest.param([came_up(RACK[0], cordoned=True)], id="cordoned"),
        pytest.param([drained(RACK[0], DrainTrigger.HOLD)], id="held off"),
        pytest.param(
            [replace(came_up(RACK[0]), taints=(Taint("node.kubernetes.io/disk-pressure", "NoSchedule"),))],
            id="its disk is full",
        ),
        pytest.param(
            [
                a_sleeper(
                    "s0", state={"phase": Phase.FAILED, "booted_at": NOW + 60, "backoff_until": NOW + HOUR}
                )
            ],
            id="set aside",
        ),
        pytest.param([], id="deleted"),
    ],
)
def test_the_next_machine_is_woken_at_once_if_the_first_goes_down(left):
    decided = decide(a_snapshot(*RACK, pods=pods(3)))
    assert wakes(decide(a_snapshot(*left, *RACK[1:], pods=pods(3)), at=NOW + 90, after=decided)) == ["s1"]


def test_a_machine_that_the_pod_left_idle_does_not_wake_the_next():
    decided = decide(a_snapshot(*RACK, pods=pods(3)))
    idle = a_snapshot(drained(RACK[0], DrainTrigger.IDLE), *RACK[1:], pods=pods(3))
    later = decide(idle, at=NOW + 900, after=decided)
    assert (wakes(later), later.pods["default/p0"].reason) == ([], Reason.ALREADY_WOKEN)


@pytest.mark.parametrize("lands", [False, True], ids=["before it lands", "under each of its successors"])
def test_a_pod_whose_machines_all_crash_does_not_take_the_whole_rack(lands):
    def after_crashes(count):
        landed = [a_pod(f"old{i}", f"s{i}", cpu=3) for i in range(count * lands)]
        waiting = a_pod(f"p{count * lands}", cpu=3)
        return a_snapshot(*map(crashed, RACK[:count]), *RACK[count:], pods=[*landed, waiting])

    decided, woken = None, []
    for count in range(4):
        decided = decide(after_crashes(count), at=NOW + count, after=decided)
        woken += wakes(decided)
    assert woken == ["s0", "s1", "s2"]
    [verdict] = decided.pods.values()
    assert "s0, s1, s2 were woken for its workload and went down" in verdict.detail
    assert wakes(decide(after_crashes(3), at=verdict.until - 1, after=decided)) == []
    assert wakes(decide(after_crashes(3), at=NOW + 60 + HOUR, after=decided)) == ["s3"]


def test_crashes_do_not_hold_back_a_workload_that_runs_elsewhere():
    landed = [a_pod(f"old{i}", f"s{i}", cpu=3) for i in range(3)]
    waiting = [*landed, a_pod("healthy", "n1", cpu=3), *pods(3)]
    snapshot = a_snapshot(a_node(), *map(crashed, RACK[:3]), *RACK[3:], pods=waiting)
    assert wakes(decide(snapshot, at=NOW + 90)) == ["s3"]


def test_a_dry_run_keeps_asking_for_the_same_machine():
    snapshot = a_snapshot(*RACK, pods=pods(3))
    assert wakes(decide(snapshot, at=NOW + 5, after=decide(snapshot))) == ["s0"]


@given(
    st.lists(st.integers(1, 8), min_size=1, max_size=12), st.lists(st.sampled_from([4, 8, 12]), min_size=1)
)
def test_machines_on_their_way_are_enough_for_the_pods_that_woke_them(cpus, sizes):
    rack = [a_sleeper(f"s{i}", cpu=size) for i, size in enumerate(sizes)]
    first = decide(a_snapshot(*rack, pods=pods(*cpus)))
    second = decide(a_snapshot(*rack, pods=pods(*cpus), running=under_way(first)), after=first)
    assert wakes(second) == []
    assert len(wakes(first)) <= len(cpus)
    assert {key: v.reason for key, v in second.pods.items()} == {
        key: v.reason for key, v in first.pods.items()
    }
