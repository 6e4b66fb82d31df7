"""A sleeper is judged as it was when awake, but for what people have changed since."""

import pytest
from msgspec.structs import replace

from cba_controller.lifecycle import transitions
from cba_controller.model import DrainTrigger, Reason, Taint, WakeTrigger
from tests.support.builders import HOUR, NOW, a_config, a_node, a_pod, a_sleeper, a_snapshot
from tests.support.planning import decide, offs, wakes

KUBEVIRT = "kubevirt.io/schedulable"
AGENT = "agent.example.com/ready"
FEATURE = "feature.node.kubernetes.io/pci-10de.present"


def slept(name="a", off_for=HOUR, **fields):
    node, then = a_node(name, **fields), NOW - off_for
    node = transitions.draining(node, then, DrainTrigger.IDLE, test_wake=False, learned={}).applied_to(node)
    node = transitions.stopping(node, then, then).applied_to(node)
    return replace(transitions.off(node, then).applied_to(node), ready=False)


def relabelled(node, key, value, *, by_hand=False):
    labels = {k: v for k, v in {**node.labels, key: value}.items() if v is not None}
    return replace(node, labels=labels, labelled_by_hand=frozenset({key} if by_hand else ()))


def selecting(key, value="true", **fields):
    return a_pod(needs={"node_selector": {key: value}}, **fields)


def booted(node):
    node = replace(transitions.waking(node, NOW, WakeTrigger.PENDING_PODS).applied_to(node), boot_id="next")
    return replace(transitions.booted(node, NOW, a_config()).applied_to(node), ready=True)


@pytest.mark.parametrize(
    ("key", "asleep", "by_hand", "restored"),
    [
        (KUBEVIRT, "false", False, True),
        (KUBEVIRT, "false", True, True),
        (AGENT, "false", False, True),
        (AGENT, None, False, True),
        (FEATURE, None, False, True),
        (AGENT, "false", True, False),
        ("fast", "false", False, False),
        ("fast", None, False, False),
        ("node-role.kubernetes.io/gpu", None, False, False),
    ],
)
def test_a_label_that_a_program_changed_is_restored(key, asleep, by_hand, restored):
    node = relabelled(slept(labels={key: "true"}), key, asleep, by_hand=by_hand)
    assert wakes(decide(a_snapshot(node, pods=[selecting(key)]))) == ["a"] * restored
    if asleep:
        assert wakes(decide(a_snapshot(node, pods=[selecting(key, asleep)]))) == ["a"] * (not restored)


def test_a_label_that_a_person_set_is_not_expected_back():
    node = slept(labels={AGENT: "true"}, labelled_by_hand=frozenset({AGENT}))
    assert wakes(decide(a_snapshot(relabelled(node, AGENT, None), pods=[selecting(AGENT)]))) == []


def test_a_label_that_is_added_counts():
    assert wakes(decide(a_snapshot(relabelled(slept(), AGENT, "true"), pods=[selecting(AGENT)]))) == ["a"]


def test_kubevirts_label_is_known_without_a_record_but_a_record_wins():
    pods = [selecting(KUBEVIRT)]
    assert wakes(decide(a_snapshot(a_sleeper(labels={KUBEVIRT: "false"}), pods=pods))) == ["s1"]
    assert wakes(decide(a_snapshot(slept(labels={KUBEVIRT: "false"}), pods=pods))) == []


def test_a_sleeper_that_still_has_the_label_goes_first():
    older = relabelled(slept("older", 9 * HOUR, labels={AGENT: "true"}), AGENT, None)
    snapshot = a_snapshot(older, slept("sure", labels={AGENT: "true"}), pods=[selecting(AGENT)])
    assert wakes(decide(snapshot)) == ["sure"]


def test_no_second_machine_wakes_while_the_label_has_yet_to_return():
    first, second = (relabelled(slept(n, labels={KUBEVIRT: "true"}), KUBEVIRT, "false") for n in "ab")
    decided = decide(a_snapshot(booted(first), second, pods=[selecting(KUBEVIRT)]), at=NOW + 200)
    assert (wakes(decided), offs(decided)) == ([], [])
    assert decided.pods["default/p1"].reason is Reason.MACHINE_ON_ITS_WAY


def test_a_label_with_a_new_value_after_the_boot_is_not_waited_for():
    stamp = "nvidia.com/gfd.timestamp"
    node = booted(relabelled(slept(labels={stamp: "1"}), stamp, "2"))
    assert decide(a_snapshot(node), at=NOW + 200).nodes["a"].reason is Reason.UNNEEDED


@pytest.mark.parametrize(
    ("key", "when", "woken"),
    [
        ("drbd.linbit.com/lost-quorum", "asleep", True),
        ("example.com/repair", "asleep, by hand", False),
        ("repair", "asleep", False),
        ("node.kubernetes.io/out-of-service", "asleep", False),
        ("nvidia.com/gpu", "awake", False),
        ("startup-taint.cluster-autoscaler.kubernetes.io/driver", "asleep, by hand", True),
        ("ignore-taint.cluster-autoscaler.kubernetes.io/cilium", "asleep, by hand", True),
        ("ebs.csi.aws.com/agent-not-ready", "asleep, by hand", True),
    ],
)
def test_a_taint_that_a_program_added_is_expected_to_lift(key, when, woken):
    taints = (Taint(key, "NoSchedule"),)
    node = slept(taints=taints if when == "awake" else ())
    node = replace(node, taints=taints, tainted_by_hand="hand" in when)
    assert wakes(decide(a_snapshot(node, pods=[a_pod()]))) == ["a"] * woken


def test_a_taint_that_outlasts_the_boot_does_not_keep_the_pod_from_the_next_machine():
    taints = (Taint("example.com/repair", "NoSchedule"),)
    first, second = (replace(slept(name), taints=taints) for name in "ab")
    assert wakes(decide(a_snapshot(first, slept("sure"), pods=[a_pod()]))) == ["sure"]
    plan = decide(a_snapshot(first, second, pods=[a_pod()]))
    assert wakes(plan) == ["a"]
    snapshot = a_snapshot(booted(first), second, pods=[a_pod()])
    for seconds, woken in ((10, []), (69, []), (70, ["b"])):
        plan = decide(snapshot, at=NOW + seconds, after=plan)
        assert wakes(plan) == woken


def test_a_machine_with_a_start_up_taint_is_still_on_its_way():
    node = replace(booted(slept()), taints=(Taint("startup-taint.example.com/driver", "NoSchedule"),))
    decided = decide(a_snapshot(node, slept("b"), pods=[a_pod()]), at=NOW + 200)
    assert (wakes(decided), offs(decided)) == ([], [])
    assert decided.pods["default/p1"].reason is Reason.MACHINE_ON_ITS_WAY
