"""Finds what needs a person, and what no longer does. No I/O.

A trouble has a key such as `wake/node-3`, by which it is told only once.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from cba_controller.lifecycle.phase import phase_of
from cba_controller.model import Node, Phase, Plan, Pod, Reason, Snapshot, WakeTrigger
from cba_controller.policy.replacement import explain_halt

UNSERVED = (Reason.FITS_NOWHERE, Reason.ALREADY_WOKEN)
"""The reasons of a pod that no machine can be woken for."""
_ROLL = "roll/"


class Notice(NamedTuple):
    """One piece of news."""

    title: str
    body: str
    is_trouble: bool


def troubles(snapshot: Snapshot, plan: Plan) -> dict[str, Notice]:
    """Returns all that needs a person now, by key, with machines first."""
    found = dict(_of_nodes(snapshot))
    if halted := next((entry for entry in snapshot.state.replacements if entry.halted), None):
        found[_ROLL] = Notice("The replacement of nodes is halted", explain_halt(halted).detail, True)
    for pod in _waiting_pods(snapshot, plan):
        if (verdict := plan.pods.get(pod.key)) and verdict.reason in UNSERVED and _key(pod) not in found:
            found[_key(pod)] = Notice(f"No machine can be woken for pod {pod.key}", verdict.detail, True)
    return found


def ends(keys: set[str], snapshot: Snapshot, plan: Plan) -> dict[str, Notice]:
    """Returns the end of each of these troubles that is seen to be over. A new try is no end."""
    waiting = set(map(_key, _waiting_pods(snapshot, plan))) if keys else set()
    over = {key: _end(key, snapshot.nodes, waiting) for key in sorted(keys)}
    return {key: Notice(title, "Nothing more needs doing.", False) for key, title in over.items() if title}


def _of_nodes(snapshot: Snapshot) -> Iterator[tuple[str, Notice]]:
    for name, node in snapshot.nodes.items():
        history = node.history
        more = f"{history.failure}. `cba why {name}` has more."
        if history.failure and _failed_to_wake(node):
            yield f"wake/{name}", Notice(f"{name} failed to wake", more, True)
        if history.failure and history.stop_failed:
            yield f"shutdown/{name}", Notice(f"{name} failed to shut down", more, True)


def _failed_to_wake(node: Node) -> bool:
    history, phase = node.history, phase_of(node)
    if phase is Phase.DOWN:
        return history.woken_by is WakeTrigger.HOLD and history.woken_at > history.booted_at
    return phase in (Phase.FAILED, Phase.WAKING) and history.wakes is False


def _waiting_pods(snapshot: Snapshot, plan: Plan) -> list[Pod]:
    """Returns the pods that have no node, or wait on one that is off."""
    asleep = (name for name, node in snapshot.nodes.items() if node.marks.off_since is not None)
    bound = (pod for name in asleep for pod in snapshot.on(name).workload if pod.key in plan.pods)
    return [*snapshot.unbound, *bound]


def _key(pod: Pod) -> str:
    """The pods of one owner make one trouble."""
    return f"pod/{pod.owner.kind} {pod.namespace}/{pod.owner.name}" if pod.owner else f"pod/pod {pod.key}"


def _end(key: str, nodes: Mapping[str, Node], waiting: set[str]) -> str:
    kind, _, name = key.partition("/")
    if kind == "roll":
        return "The replacement of nodes is no longer halted"
    if kind == "pod":
        return "" if key in waiting else f"{name[0].upper()}{name[1:]} no longer waits for a machine"
    if (node := nodes.get(name)) is None:
        return f"{name} is no longer in the cluster"
    if kind == "wake":
        return f"{name} is back in service" if phase_of(node) is Phase.ON else ""
    if node.history.stop_failed:
        return ""
    return f"{name} has shut down" if node.marks.off_since is not None else f"{name} is back in service"
