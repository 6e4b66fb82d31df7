"""What a node that is out of service will look like to the scheduler once it is back."""

from msgspec.structs import replace

from cba_controller.lifecycle.phase import UNTOUCHED, is_adopted, phase_of
from cba_controller.model import Labels, Node, Taint
from cba_controller.model.constraints import is_device

_LIFECYCLE_TAINTS = frozenset(
    {
        "node.kubernetes.io/unreachable",
        "node.kubernetes.io/unschedulable",
        "node.kubernetes.io/network-unavailable",
        "node.cloudprovider.kubernetes.io/shutdown",
    }
)
_STARTUP_TAINT_PREFIXES = ("startup-taint.", "ignore-taint.cluster-autoscaler.kubernetes.io/")
_STARTUP_TAINT_SUFFIXES = ("/not-ready", "/agent-not-ready")
_KUBEVIRT_SCHEDULABLE = "kubevirt.io/schedulable"
"""KubeVirt's agent writes it at each heartbeat, so a person's edit of it does not outlast a boot."""
_SETTINGS_DOMAINS = (".kubernetes.io", ".k8s.io", ".cba.dev")
_FEATURE_DOMAIN = ".feature.node.kubernetes.io"


def as_uncordoned(node: Node) -> Node:
    """Returns the node without its cordon, and without the taints that lift by themselves."""
    taints = tuple(taint for taint in node.taints if not _lifts_by_itself(taint))
    return replace(node, cordoned=False, taints=taints)


def as_awake(node: Node) -> Node:
    """Returns a sleeping or booting node as it will be in service.

    It gets back its capacity, and what programs have changed in its labels and taints since it was drained.
    What people have changed stays.
    """
    history, awake = node.history, replace(as_uncordoned(node), ready=True)
    if phase_of(node) in UNTOUCHED:
        allocatable = {**node.allocatable, **_missing_devices(node)}
        return replace(awake, allocatable=allocatable, labels={**node.labels, **_missing_labels(node)})
    if changed := labels_to_restore(node):
        awake = replace(awake, labels={**node.labels, **changed})
    if is_adopted(node):
        return awake
    if history.taints is not None and not node.tainted_by_hand:
        taints = tuple(t for t in awake.taints if t.key in history.taints or not _may_be_a_programs(t.key))
        awake = replace(awake, taints=taints)
    return replace(awake, allocatable=history.capacity or node.allocatable)


def labels_of_programs(node: Node) -> Labels:
    """Returns the labels that a program may change or remove once the node is off."""
    return {key: value for key, value in node.labels.items() if _is_a_programs_label(node, key)}


def labels_to_restore(node: Node) -> Labels:
    """Returns the labels of a sleeper that programs have changed or removed, with their old values."""
    history = node.history
    if history.taints is None and _KUBEVIRT_SCHEDULABLE in node.labels:
        return {_KUBEVIRT_SCHEDULABLE: "true"}  # It went off with no record.
    return {
        key: value
        for key, value in history.labels.items()
        if node.labels.get(key) != value and _is_a_programs_label(node, key)
    }


def edits_to_undo(node: Node) -> int:
    """Returns how many labels and taints the node has that we take for a program's doing while it slept."""
    before = node.history.taints
    hard = (t.key for t in node.taints if t.effect != "PreferNoSchedule" and not _lifts_by_itself(t))
    added = [key for key in hard if before is not None and key not in before and _may_be_a_programs(key)]
    return len(added) + len(labels_to_restore(node))


def is_initializing(node: Node) -> bool:
    """Whether a Ready node still bears a start-up taint, or lacks a device or label that it used to have."""
    # A cordon brings one of these taints with it.
    tainted = not node.cordoned and any(map(_lifts_by_itself, node.taints))
    return tainted or bool(_missing_devices(node) or _missing_labels(node))


def lost_in_resume(node: Node) -> dict[str, int]:
    """Returns the devices that a machine had before its last suspend, and lacks now."""
    return _missing_devices(node) if node.history.resumed else {}


def _missing_devices(node: Node) -> dict[str, int]:
    return {
        resource: amount
        for resource, amount in node.history.capacity.items()
        if is_device(resource) and node.allocatable.get(resource, 0) < amount
    }


def _missing_labels(node: Node) -> Labels:
    """Returns the labels that are still absent or false after a boot. Others may have changed for good."""
    changed = labels_to_restore(node) if node.history.labels else {}
    return {key: value for key, value in changed.items() if node.labels.get(key, "false") == "false"}


def _lifts_by_itself(taint: Taint) -> bool:
    key = taint.key
    return (
        key in _LIFECYCLE_TAINTS
        or key.startswith(_STARTUP_TAINT_PREFIXES)
        or key.endswith(_STARTUP_TAINT_SUFFIXES)
    )


def _is_a_programs_label(node: Node, key: str) -> bool:
    return key == _KUBEVIRT_SCHEDULABLE or (_may_be_a_programs(key) and key not in node.labelled_by_hand)


def _may_be_a_programs(key: str) -> bool:
    """Whether a program might set this key because a node is off.

    Kubernetes keeps keys with no domain for people. Its own, and ours, are settings or facts that stay.
    """
    domain, slash, _ = f".{key}".partition("/")
    return bool(slash) and (domain.endswith(_FEATURE_DOMAIN) or not domain.endswith(_SETTINGS_DOMAINS))
