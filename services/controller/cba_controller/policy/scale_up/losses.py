"""Counts the machines that were woken for a workload and then went down.

One such machine says nothing about the workload, so the next is woken at once. Several in a row may be its
doing, as with a job that hangs a GPU driver, and it must not take down the whole rack.
"""

from functools import cached_property

from cba_controller.model import SHEDDING, Node, Phase, Pod, Trigger, Verdict, findings, keys
from cba_controller.policy.context import PlanContext
from cba_controller.policy.resumes import devices_lost
from cba_controller.policy.unhelpful import workload_of

MOST_LOST = 3
"""Once a workload has lost so many machines within `wake.retryAfter`, it wakes no more."""
_TROUBLE_TAINT = "node.kubernetes.io/"


def is_lost(context: PlanContext, node: Node) -> bool:
    """Whether a machine that has booted has since left service, other than as idle or for a ceiling."""
    if context.phase[node.name] is not Phase.ON:
        return node.marks.state.cause not in (Trigger.IDLE, Trigger.EXCHANGE, *SHEDDING)
    if keys.SUSPEND_FAILED in node.annotations and devices_lost(node, context.snapshot):
        return True
    return not node.ready or node.cordoned or any(t.key.startswith(_TROUBLE_TAINT) for t in node.taints)


class Losses:
    """The machines that each workload has lost within `wake.retryAfter`."""

    def __init__(self, context: PlanContext) -> None:
        self._context = context
        oldest = context.now - context.config.wake.retry_after
        self.memory = {
            workload: recent
            for workload, lost in context.memory.wake.lost.items()
            if (recent := {name: at for name, at in lost.items() if at > oldest})
        }
        # A pod that landed on such a machine is no longer Pending, but its successor will be.
        for node in context.down:
            if node.marks.state.cause is Trigger.PENDING_PODS and node.marks.state.booted_at > oldest:
                for pod in context.snapshot.on(node.name).workload:
                    self.note(pod, node.name)

    def note(self, pod: Pod, node: str) -> None:
        self.memory.setdefault(workload_of(pod), {}).setdefault(node, self._context.now)

    def verdict(self, pod: Pod) -> Verdict | None:
        """Returns why no more machines are woken for this pod, or None."""
        lost = self.memory.get(workload_of(pod), {})
        if len(lost) < MOST_LOST or workload_of(pod) in self._running:
            return None
        latest = list(lost)[-MOST_LOST:]
        until = lost[latest[0]] + self._context.config.wake.retry_after
        self._context.requeue_at(until)
        return Verdict(findings.MACHINES_LOST, name=", ".join(latest), until=until)

    @cached_property
    def _running(self) -> set[str]:
        """The workloads with a Ready pod on a node in service, which shows that machines can bear them."""
        pods = (self._context.snapshot.on(node.name).workload for node in self._context.schedulable)
        return {workload_of(pod) for there in pods for pod in there if pod.ready}
