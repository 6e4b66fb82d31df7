"""Room is judged for the pod that an owner will make, and not for the one that runs."""

import json

import pytest

from cba_controller.kube.decode.owners import decode_template_needs
from cba_controller.model import Owner, Reason
from cba_controller.model.templates import OwnerTemplates
from tests.kube.test_decode_pods import REQUIRED, asks
from tests.policy.test_blockers import found
from tests.support.builders import a_node, a_pod, a_snapshot
from tests.support.planning import decide, offs

NODES = (a_node("a", cpu=8), a_node("b", managed=False))
FIELDS = {
    "ReplicaSet": "replica_sets",
    "StatefulSet": "stateful_sets",
    "ReplicationController": "replication_controllers",
}
ONLY_SSD = {"nodeSelectorTerms": [{"matchExpressions": [{"key": "ssd", "operator": "Exists"}]}]}


def owned(kind="ReplicaSet", *, runs_with=1, cpu="1", **spec):
    owner = {"spec": {"template": {"spec": {"containers": [asks(cpu)], **spec}}}}
    needs = decode_template_needs(json.dumps(owner).encode())
    return {
        "pods": [a_pod("web-0", "a", cpu=runs_with, owner=Owner(kind, "web"))],
        "templates": OwnerTemplates(**{FIELDS[kind]: {"default/web": needs}}),
    }


@pytest.mark.parametrize("kind", FIELDS)
@pytest.mark.parametrize(
    "template",
    [
        {"cpu": "6"},
        {"nodeSelector": {"ssd": "yes"}},
        {"affinity": {"nodeAffinity": {REQUIRED: ONLY_SSD}}},
        {"nodeName": "a"},
        # An admission webhook may have made the pod larger, and would do so again.
        {"runs_with": 6},
    ],
)
def test_a_node_stays_on_if_the_next_pod_would_fit_nowhere_else(kind, template):
    decided = decide(a_snapshot(*NODES, **owned(kind, **template)), resource_aware={"enabled": False})
    assert decided.nodes["a"].reason is Reason.NO_PLACE
    assert offs(decide(a_snapshot(*NODES, **owned(kind, cpu="3")))) == ["a"]


def test_the_list_of_blockers_names_its_workload():
    facts = owned(cpu="6")
    facts["pods"].append(a_pod("bare", "a", owner=None))
    assert "ReplicaSet default/web" in str(found(*NODES, **facts))
