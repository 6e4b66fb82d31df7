"""Follows DaemonSet rollouts, which stall on nodes that are asleep."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

from cba_controller.config.schema import Config
from cba_controller.lifecycle.phase import has_failed_before, phase_of
from cba_controller.lifecycle.scope import is_managed
from cba_controller.model import (
    DaemonSet,
    Hold,
    Node,
    Phase,
    Pod,
    Rollout,
    Snapshot,
    Verdict,
    WakeTrigger,
    findings,
)

STALLED_AFTER = 5
LONGEST_HOLD = 3600


class Rollouts:
    """The rollouts that wakes can help. `memory` is for the next plan, which tells a stall by it."""

    def __init__(
        self,
        snapshot: Snapshot,
        config: Config,
        daemon_sets: Iterable[DaemonSet],
        memory: Mapping[tuple[str, str], Rollout],
        now: float,
    ) -> None:
        self._snapshot, self._config, self._now = snapshot, config, now
        self.memory: dict[tuple[str, str], Rollout] = {}
        self._live: list[tuple[DaemonSet, Rollout]] = []
        for daemon_set in daemon_sets:
            key = (daemon_set.uid, daemon_set.template_generation)
            rollout = memory.get(key)
            updating = daemon_set.rolls and daemon_set.updated < daemon_set.desired
            if not updating and (rollout is None or daemon_set.available >= daemon_set.desired):
                continue
            if self._is_hopeless(daemon_set):
                continue
            if rollout is None or rollout.updated != daemon_set.updated:
                rollout = Rollout(rollout.began if rollout else now, now, daemon_set.updated)
            self.memory[key] = rollout
            if now < rollout.began + LONGEST_HOLD:
                self._live.append((daemon_set, rollout))

    def awaited(self) -> Iterator[tuple[Node, DaemonSet, float]]:
        """Yields each sleeper that a rollout needs, with the time at which that rollout counts as stalled."""
        for daemon_set, rollout in self._live:
            sleepers, lost = self._away(daemon_set)
            if not sleepers or daemon_set.updated >= daemon_set.desired:
                continue
            in_the_way = len(sleepers) + lost >= daemon_set.max_unavailable or _counts_sleepers(daemon_set)
            unready = sum(not pod.ready for pod in self._pods_on_ready_nodes(daemon_set))
            if in_the_way and lost + unready < daemon_set.max_unavailable:
                yield from ((node, daemon_set, rollout.progressed + STALLED_AFTER) for node in sleepers)

    def needs(self, node: Node) -> Verdict | None:
        """Returns which rollout keeps this node on, or None."""
        is_woken_for_one = node.history.woken_by is WakeTrigger.ROLLOUT
        for daemon_set, rollout in self._live:
            if pod := self._pod_of(daemon_set, node):
                needed = daemon_set.updated < daemon_set.desired or not pod.ready or is_woken_for_one
            else:
                needed = is_woken_for_one and node.history.woken_at >= rollout.began
            if needed:
                name = f"{daemon_set.namespace}/{daemon_set.name}"
                return Verdict(findings.ROLLOUT, name=name, until=rollout.began + LONGEST_HOLD)
        return None

    def _is_hopeless(self, daemon_set: DaemonSet) -> bool:
        """Whether nodes that we cannot bring back stall the rollout, whatever the others do."""
        _, lost = self._away(daemon_set)
        if lost >= daemon_set.max_unavailable:
            return True
        pods = self._pods_on_ready_nodes(daemon_set)
        can_never_end = lost > 0 and _counts_sleepers(daemon_set)
        return can_never_end and all(pod.ready and _is_updated(pod, daemon_set) for pod in pods)

    def _away(self, daemon_set: DaemonSet) -> tuple[list[Node], int]:
        """Splits its nodes that are not Ready into the sleepers, and a count of those that will stay away."""
        sleepers, lost = [], 0
        for node in self._not_ready:
            if pod := self._pod_of(daemon_set, node):
                # Only a running kubelet starts a pod or gives it an address.
                has_run = _is_updated(pod, daemon_set) and (pod.started or pod.ip)
                had_its_turn = has_run and node.history.woken_by is WakeTrigger.ROLLOUT
                coming = phase_of(node) is Phase.WAKING and not has_failed_before(node)
                if coming or (self._can_wake(node) and not had_its_turn):
                    sleepers.append(node)
                else:
                    lost += 1
        return sleepers, lost

    def _can_wake(self, node: Node) -> bool:
        return (
            phase_of(node) in (Phase.STOPPING, Phase.OFF)
            and is_managed(node, self._config)
            and node.marks.hold_at(self._now) is not Hold.OFF
            and not self._snapshot.wiring_of(node.name).cannot_wake
        )

    @cached_property
    def _not_ready(self) -> list[Node]:
        """The nodes that are not Ready, longest off first."""
        nodes = (node for node in self._snapshot.nodes.values() if not node.ready)
        return sorted(nodes, key=lambda node: (node.marks.off_since or 0, node.name))

    def _pods_on_ready_nodes(self, daemon_set: DaemonSet) -> Iterator[Pod]:
        nodes = self._snapshot.nodes.values()
        return (pod for node in nodes if node.ready and (pod := self._pod_of(daemon_set, node)))

    def _pod_of(self, daemon_set: DaemonSet, node: Node) -> Pod | None:
        pods = self._snapshot.on(node.name).pods
        return next((pod for pod in pods if pod.owner and pod.owner.uid == daemon_set.uid), None)


def _is_updated(pod: Pod, daemon_set: DaemonSet) -> bool:
    return pod.labels.get("pod-template-generation") == daemon_set.template_generation


def _counts_sleepers(daemon_set: DaemonSet) -> bool:
    """Whether it tolerates unreachable nodes, so that its rollout cannot end without the sleepers."""
    return any(
        toleration.key in ("", "node.kubernetes.io/unreachable") and toleration.effect in ("", "NoSchedule")
        for toleration in daemon_set.template.needs.tolerations
    )
