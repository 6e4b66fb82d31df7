"""What an unset `minNodes`, `loadAverageStrategy.enabled` and `cooldown` mean, and a first test wake."""

import pytest
from msgspec.structs import replace

from cba_controller.config.loading import load_settings
from cba_controller.config.published import from_published, without_secrets
from cba_controller.config.schema import Config
from cba_controller.model import Load, Memory, Phase, PowerCapabilities, Readings, Reason, Taint, findings
from cba_controller.policy.planner import plan
from tests.support.builders import HOUR, NOW, a_node, a_pod, a_sleeper, a_snapshot
from tests.support.planning import decide, load_rule, offs, wakes

TAINTED = (Taint("dedicated", "NoSchedule"),)


@pytest.mark.parametrize(
    ("other", "goes"),
    [
        pytest.param(a_node("other", managed=False), True, id="an unmanaged worker"),
        pytest.param(
            a_node("other", labels={"node-role.kubernetes.io/master": ""}), True, id="an open server"
        ),
        pytest.param(a_node("other", managed=False, taints=TAINTED), False, id="tainted"),
        pytest.param(a_node("other", managed=False, cordoned=True), False, id="cordoned"),
        pytest.param(a_node("other", managed=False, ready=False), False, id="down"),
    ],
)
def test_by_default_one_node_that_takes_ordinary_pods_stays_whether_managed_or_not(other, goes):
    assert offs(decide(a_snapshot(a_node("gpu", gpus=1), other), min_nodes=None)) == ["gpu"] * goes
    assert wakes(decide(a_snapshot(a_sleeper("gpu", gpus=1), other), min_nodes=None)) == ["gpu"] * (not goes)


def test_a_minimum_that_is_set_counts_only_managed_nodes():
    decided = decide(a_snapshot(a_node("gpu"), a_node("other", managed=False)), min_nodes=1)
    assert decided.nodes["gpu"].finding is findings.MINIMUM


def test_a_tainted_machine_is_neither_kept_nor_woken_for_ordinary_pods():
    decided = decide(a_snapshot(a_node("a", taints=TAINTED), a_sleeper("b", taints=TAINTED)), min_nodes=None)
    assert (offs(decided), wakes(decided)) == (["a"], [])


@pytest.mark.parametrize(
    ("loads", "reason"),
    [
        pytest.param({"a": 0.69, "busy": 5}, Reason.UNNEEDED, id="beside a busy node"),
        pytest.param({"a": 0.1, "busy": None, "b": None}, Reason.UNNEEDED, id="beside silent agents"),
        pytest.param({"busy": 5}, Reason.UNNEEDED, id="no agent"),
        pytest.param({"a": 0.7}, Reason.BUSY, id="busy itself"),
        pytest.param({"a": None}, Reason.LOAD_UNKNOWN, id="its agent is silent"),
    ],
)
def test_by_default_only_a_nodes_own_load_counts(loads, reason):
    others = (a_node(name, managed=False) for name in ("busy", "b"))
    decided = decide(a_snapshot(a_node("a"), a_sleeper(), *others, loads=loads))
    assert (decided.nodes["a"].reason, wakes(decided)) == (reason, [])


def test_with_the_strategy_switched_off_no_load_counts():
    assert offs(decide(a_snapshot(a_node("a"), loads={"a": 5}), **load_rule(enabled=False))) == ["a"]


def test_an_old_reading_runs_the_timer_but_begins_no_drain():
    def with_reading(age, **settings):
        readings = Readings({"a": Load(0, 4, NOW - age), "b": Load(0, 4, NOW)})
        return decide(a_snapshot(a_node("a"), a_node("b"), readings=readings), **settings)

    assert with_reading(300, unneeded_for=600).nodes["a"].finding is findings.UNNEEDED_TIMER
    assert (offs(due := with_reading(300)), due.awaits_load) == ([], {"a"})
    assert (offs(read := with_reading(10)), read.awaits_load) == (["a"], set())


@pytest.mark.parametrize(
    ("settings", "enabled"),
    [
        ({}, None),
        ({"loadAverageStrategy": {"nodeThreshold": 0.9, "scaleUpThreshold": None}}, None),
        ({"dryRunLoad": {"node": 0.1}}, None),
        ({"loadAverageStrategy": {"scaleDownThreshold": 0.5}}, True),
        ({"loadAverageStrategy": {"scaleUpThreshold": 0.9}}, True),
        ({"dryRunLoad": {"clusterUp": 0}}, True),
        ({"dryRunLoad": {"clusterDown": 0.1}}, True),
        ({"loadAverageStrategy": {"enabled": False, "scaleUpThreshold": 0.9}}, False),
    ],
)
def test_a_cluster_threshold_or_flag_switches_the_whole_strategy_on(settings, enabled):
    config = load_settings(settings, [], environ={}).config
    assert config.load_average_strategy.enabled is enabled
    assert from_published(without_secrets(config)).load_average_strategy.enabled is enabled


def goes_after(changed, *, suspends, **settings):
    """Whether an unneeded machine goes at once, a second after another one has changed its power."""
    wiring = {"a": PowerCapabilities(suspends=suspends)}
    config = Config(min_nodes=0, unneeded_for=0, **settings)
    return offs(plan(a_snapshot(a_node("a"), changed, wiring=wiring), Memory(NOW - HOUR), config, NOW)) == [
        "a"
    ]


def test_unless_it_is_set_a_suspend_has_no_cooldown_and_starts_none():
    off, suspended = a_sleeper(off_for=1), a_sleeper(off_for=1, state={"resumes": 0})
    assert [goes_after(off, suspends=True), goes_after(suspended, suspends=False)] == [True, True]
    assert not goes_after(off, suspends=False)
    assert not goes_after(suspended, suspends=True, cooldown=300)


def through_a_wake(*, for_test, pods=()):
    """The plan just after a wake of a machine that had been unneeded for long enough."""
    timers = {"unneeded_for": 600, "cooldown": 300, "boot_cooldown": 1800, "verify_wake": True}
    decided = decide(a_snapshot(a_node("a")), at=NOW - 700, **timers)
    waking = a_sleeper("a", state={"phase": Phase.WAKING, "test_wake": for_test, "woken_at": NOW - 60})
    decided = decide(a_snapshot(waking), at=NOW - 60, after=decided, **timers)
    state = {"wakes": True, "woken_at": NOW - 60, "booted_at": NOW - 5, "cause": "load"}
    state |= {"woken_by": "test"} if for_test else {}
    starting = a_node("a", state=state, taints=(Taint("node.cilium.io/agent-not-ready", "NoSchedule"),))
    decided = decide(a_snapshot(starting), at=NOW - 5, after=decided, **timers)
    assert not offs(decided)
    return decide(a_snapshot(replace(starting, taints=()), pods=pods), after=decided, **timers)


def test_after_a_good_test_wake_an_unneeded_machine_goes_straight_back_to_sleep():
    assert offs(through_a_wake(for_test=True)) == ["a"]
    assert through_a_wake(for_test=True, pods=[a_pod("web", "a")]).nodes["a"].reason is Reason.NO_PLACE
    assert through_a_wake(for_test=False).nodes["a"].reason is Reason.BOOT_COOLDOWN
