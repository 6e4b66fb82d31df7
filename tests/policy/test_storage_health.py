"""A roll waits until a store says that it is healthy, or a person does."""

import re

import pytest
from msgspec.structs import replace

from cba_controller.model import DrainTrigger, Reason, findings
from cba_controller.model.storage import CONFIRMED_HEALTHY, CephHealth
from cba_controller.policy.context import PlanContext
from cba_controller.policy.rules.rule import Response, Stage
from cba_controller.policy.rules.table import RuleChecker
from tests.policy.test_replacing import asking, replaced
from tests.policy.test_rolls import storage_rack
from tests.policy.test_what_keeps_a_node_on import DAEMON, MANAGER
from tests.support.builders import HOUR, NOW, a_config, a_pod, a_snapshot
from tests.support.planning import decide

SATELLITE = {"labels": {"app.kubernetes.io/component": "linstor-satellite"}, "owner": DAEMON}
DEGRADED = {"longhorn_unhealthy": {"longhorn-system/pvc-1": "degraded"}}


def ceph(problem="", checked_at=NOW - 30, namespace="default"):
    return {"ceph_health": {"c": CephHealth(namespace, problem, checked_at)}}


def with_node(snapshot, node):
    return replace(snapshot, nodes={**snapshot.nodes, node.name: node})


def as_advised(snapshot):
    """Does to the node `a` what its verdict says."""
    advice = decide(snapshot).replacements["a"].fix
    value = re.search(f"`kubectl annotate --overwrite node a {CONFIRMED_HEALTHY}=(.*)`", advice)[1]
    return with_node(snapshot, asking("a", aws=False, annotations={CONFIRMED_HEALTHY: value}))


@pytest.mark.parametrize(
    ("kind", "facts", "says"),
    [
        ("longhorn", DEGRADED, "volume longhorn-system/pvc-1 is degraded"),
        ("longhorn", {"longhorn_unhealthy": None}, "cannot be read"),
        ("ceph", ceph("HEALTH_WARN, PG_DEGRADED"), "PG_DEGRADED"),
        ("ceph", ceph(checked_at=NOW - HOUR), "cannot be read"),
        ("ceph", ceph(namespace="another"), "cannot be read"),
    ],
)
def test_a_storage_node_steps_aside_until_its_store_or_a_person_says_healthy(kind, facts, says):
    snapshot = storage_rack(kind, **facts)
    assert says in decide(snapshot).replacements["a"].problem
    assert replaced(snapshot) == ["c"]
    assert replaced(storage_rack(kind)) == replaced(as_advised(snapshot)) == ["a"]


def test_cephs_word_from_before_the_last_reboot_does_not_count():
    rebooted = asking("b", aws=False, state={"booted_at": NOW - 20})
    assert replaced(with_node(storage_rack("ceph", **ceph(checked_at=NOW - 30)), rebooted)) == ["c"]
    assert replaced(with_node(storage_rack("ceph", **ceph(checked_at=NOW - 10)), rebooted)) == ["a"]


def test_a_persons_word_lasts_until_a_node_of_the_store_next_comes_up():
    def rack(**fields):
        pods = [a_pod("on-a", "a", **SATELLITE), a_pod("on-b", "b", **SATELLITE, **fields)]
        return a_snapshot(asking("a", aws=False), asking("b", aws=False), pods=pods)

    assert (replaced(rack()), decide(rack()).replacements["a"].reason) == ([], Reason.STORAGE)
    confirmed = as_advised(rack())
    assert replaced(confirmed) == ["a"]
    assert replaced(with_node(confirmed, asking("b", aws=False, ready_changed=NOW - 60))) == []
    starting = with_node(rack(ready=False), confirmed.nodes["a"])
    assert "default/on-b is not Ready" in decide(starting).replacements["a"].detail


def test_health_is_asked_again_before_the_first_eviction_but_not_after_the_last():
    def objection(*pods):
        snapshot = storage_rack("longhorn", pods=pods, **DEGRADED)
        rules = RuleChecker(PlanContext(snapshot, a_config(), NOW, reconsidered="a"))
        return rules.objection(snapshot.nodes["a"], DrainTrigger.REPLACEMENT, Stage.AT_REST)

    verdict, response = objection(a_pod("manager", "a", labels=MANAGER))
    assert (verdict.finding, response) == (findings.STORAGE_UNHEALTHY, Response.WAIT)
    assert objection() is None
