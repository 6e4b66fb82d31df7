"""Rules that let storage nodes be replaced one at a time, each once the storage has recovered."""

from cba_controller.model import ActionKind, Verdict, findings
from cba_controller.policy.rules.pods import storage_on
from cba_controller.policy.rules.rule import Candidate


def another_is_replaced(it: Candidate) -> Verdict | None:
    """Lets a storage node begin only while no other node is being replaced.

    A node that is rebooting has lost its Ceph daemons, so nothing shows any longer whether it holds storage.
    """
    snapshot = it.snapshot
    begun = [entry.node for entry in snapshot.state.replacements]
    if it.node.name in begun:
        return None
    if not it.context.reconsidered:
        begun += (action.node for action in snapshot.running.values() if action.verb is ActionKind.REPLACE)
        begun += (node.name for node in it.removal.removed)
    return Verdict(findings.STORAGE_GOES_ALONE, begun[0]) if begun and storage_on(it) else None


def still_recovering(it: Candidate) -> Verdict | None:
    """Waits for the storage pods on other nodes, where no PodDisruptionBudget of this node's would.

    Longhorn's budgets are for one node each, and Rook can be told to make none.
    """
    if it.config.replacement.force or not storage_on(it):
        return None
    daemons = (pod for pod in it.snapshot.on(it.node.name).pods if pod.is_ceph_daemon)
    ceph = any(not it.context.budgets_of(pod) for pod in daemons)
    longhorn = it.node.name in it.snapshot.longhorn_replicas
    for pod in it.context.unready_pods:
        if pod.node != it.node.name and (
            (ceph and pod.is_ceph_daemon) or (longhorn and pod.is_instance_manager)
        ):
            return Verdict(findings.STORAGE_RECOVERING, pod=pod.key)
    return None
