"""The allowed changes of phase. Each function returns the one patch that makes its change."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from cba_controller.config.schema import Config
from cba_controller.lifecycle.awake import labels_of_programs, lost_in_resume
from cba_controller.lifecycle.evidence import Prospect, has_rebooted, is_suspended
from cba_controller.lifecycle.phase import phase_of
from cba_controller.lifecycle.ready_time import measured_until
from cba_controller.lifecycle.scope import is_on_aws
from cba_controller.lifecycle.waits import is_patient
from cba_controller.model import Hold, Node, NodePatch, Phase, Taint, Trigger, Wait, keys
from cba_controller.model.times import format_time

NEXT: dict[Phase, set[Phase]] = {
    Phase.ON: {Phase.DRAINING, Phase.REPLACING, Phase.OFF},
    Phase.DRAINING: {Phase.ON, Phase.DRAINED, Phase.STOPPING},
    Phase.DRAINED: {Phase.ON},
    Phase.STOPPING: {Phase.ON, Phase.OFF, Phase.FAILED},
    Phase.OFF: {Phase.ON, Phase.WAKING},
    Phase.WAKING: {Phase.ON, Phase.OFF, Phase.FAILED},
    Phase.FAILED: {Phase.ON, Phase.WAKING},
    Phase.REPLACING: {Phase.ON},
}
REQUEST_WINDOW = 20
"""How long a shutdown or reboot request is valid."""
SLOWEST_SHUTDOWN = 300
"""A node that is Ready again in the same boot may have been only out of reach, and still be shutting down."""
SURPLUS = Taint(keys.SURPLUS_TAINT, "PreferNoSchedule")
_NO_FAILURES: dict[str, Any] = {"failures": 0, "backoff_until": 0, "failure": "", "stop_failed": False}
_NOT_WOKEN: dict[str, Any] = {"woken_for": "", "woken_for_test": False}
_Annotations = dict[str, str | None]


def draining(
    node: Node, now: float, trigger: Trigger, *, test_wake: bool, learned: Mapping[str, str | None]
) -> NodePatch:
    """Cordons the node, and stores what a wake will need. A test uses up the hold that ordered it."""
    annotations: _Annotations = dict(learned)
    if trigger is Trigger.TEST:
        annotations |= dict.fromkeys(keys.HOLD_KEYS)
    changes: dict[str, Any] = {"cause": trigger, "test_wake": test_wake}
    changes |= {"labels": labels_of_programs(node), "taints": tuple(t.key for t in node.taints)}
    if is_patient(node, trigger):
        changes["awaiting"] = Wait.BINDINGS
    return _move(node, Phase.DRAINING, now, annotations, cordoned=True, **changes)


def awaiting(node: Node, now: float, wait: Wait | None) -> NodePatch:
    """Records what a cordoned node waits for next. None means that its evictions begin."""
    return amended(node, awaiting=wait, awaiting_since=now)


def drained(node: Node, now: float) -> NodePatch:
    """Records that a node under `cba drain` is empty."""
    return _move(node, Phase.DRAINED, now, failures=0, failure="")


def replacing(node: Node, now: float) -> NodePatch:
    """Cordons the node for its replacement."""
    changes: dict[str, Any] = {"cause": Trigger.REPLACEMENT, "awaiting": Wait.BINDINGS}
    return _move(node, Phase.REPLACING, now, cordoned=True, boot_id=node.boot_id, **changes)


def stopping(node: Node, now: float, not_after: float, *, resumes: int | None = None) -> NodePatch:
    """Marks the node off, ahead of a request that is valid until `not_after`.

    With `resumes`, its agent's count, the request is a suspend.
    """
    boot: dict[str, Any] = {"boot_id": node.boot_id, "ready_changed": node.ready_changed, "resumes": resumes}
    capacity = {**node.allocatable, **lost_in_resume(node)}  # A boot brings those back.
    mark: _Annotations = {keys.POWERED_OFF: format_time(now)}
    return _move(node, Phase.STOPPING, now, mark, not_after=not_after, capacity=capacity, **boot)


def off(node: Node, now: float, *, answered: bool = False) -> NodePatch:
    """Records that it is off or suspended. `answered` means that our request is no longer on its way."""
    state, since = node.marks.state, node.marks.off_since
    mark: _Annotations = {keys.POWERED_OFF: format_time(now if since is None else since)}
    changes = _NO_FAILURES | {"boot_id": state.boot_id or node.boot_id, "may_stop_until": 0}
    if is_suspended(node):
        changes["ready_changed"] = node.ready_changed
    return _move(
        node, Phase.OFF, now, mark, cordoned=True, not_after=0 if answered else state.not_after, **changes
    )


def waking(node: Node, now: float, trigger: Trigger, why: str = "") -> NodePatch:
    """Records a wake, ahead of its first request."""
    state = node.marks.state
    return _move(
        node,
        Phase.WAKING,
        now,
        cause=trigger,
        woken_at=now,
        woken_for=why,
        woken_for_rollout=trigger is Trigger.ROLLOUT,
        woken_for_test=trigger is Trigger.TEST,
        boot_id=node.boot_id,
        resumes=state.resumes if is_suspended(node) else None,
        capacity=node.allocatable if state.phase is Phase.ON else state.capacity,
        failures=state.failures if state.phase is Phase.FAILED else 0,
        hold_seen=node.marks.hold_id if node.marks.hold is Hold.ON else "",
    )


def wake_unsent(node: Node, now: float) -> NodePatch:
    """Takes back a wake for which no request could be sent. The machine is not blamed."""
    if node.marks.state.failures:
        return _move(node, Phase.FAILED, now, backoff_until=0)
    return _move(node, Phase.OFF, node.marks.off_since or 0)


def set_aside(node: Node, now: float, config: Config, failure: str) -> NodePatch:
    """Gives up on a machine that did not wake, or hung in its shutdown, until `wake.retryAfter`."""
    state = node.marks.state
    patch = _move(
        node,
        Phase.FAILED,
        now,
        wakes=False if state.phase is Phase.WAKING else state.wakes,
        failures=state.failures + 1,
        backoff_until=now + config.wake.retry_after,
        failure=failure,
        stop_failed=state.stop_failed or state.phase is Phase.STOPPING,
    )
    return suspend_failed(patch, failure) if is_suspended(node) else patch


def stop_failed(patch: NodePatch, node: Node) -> NodePatch:
    """Adds to a patch the record that the machine's shutdown or suspend has failed."""
    state = amended(patch.applied_to(node), stop_failed=True).annotations
    return replace(patch, annotations={**patch.annotations, **state})


def suspend_failed(patch: NodePatch, why: str) -> NodePatch:
    """Adds to a patch the mark by which the machine is powered off in future, and not suspended."""
    return replace(patch, annotations={**patch.annotations, keys.SUSPEND_FAILED: why})


def booted(node: Node, now: float, config: Config, *, slept: bool = True) -> NodePatch:
    """Returns a node that was off to service. Its new boot also fulfils a request for a reboot.

    `slept` is False for a machine that turns out never to have suspended, which proves no wake.
    """
    state, woken = node.marks.state, slept and phase_of(node) is Phase.WAKING
    changes: dict[str, Any] = (
        {"wakes": True, **_NO_FAILURES} if woken else {"backoff_until": 0, "failures": 0, **_NOT_WOKEN}
    )
    if woken:
        changes |= measured_until(node, now, resumed=is_suspended(node))
    if slept:
        changes["resumed"] = is_suspended(node)
    if not woken and state.resumes is not None and state.wakes is False and has_rebooted(node):
        changes["wakes"] = (
            None  # It had to be restarted, so the fault was in its resume and not in its way on.
        )
    if state.boot_id and not has_rebooted(node) and not is_suspended(node):
        changes |= {"may_stop_until": now + SLOWEST_SHUTDOWN, "stop_denied": False}
    else:
        changes["may_stop_until"] = 0
    fulfilled = has_rebooted(node) and not is_on_aws(node, config)
    return _in_service(node, now, {keys.REPLACE: None} if fulfilled else {}, booted_at=now, **changes)


def replaced(node: Node, now: float) -> NodePatch:
    """Returns a node to service after its replacement, and removes the request."""
    return _in_service(
        node, now, {keys.REPLACE: None}, booted_at=now, resumed=False, **_NOT_WOKEN, **_NO_FAILURES
    )


def called_off(node: Node, now: float) -> NodePatch:
    """Returns a node to service, with no back-off."""
    return _in_service(node, now, {})


def backed_off(
    node: Node, now: float, config: Config, failure: str, prospect: Prospect | None = None
) -> NodePatch:
    """Returns a node to service after a failure, and leaves it alone for twice as long each time.

    `prospect` is given if a shutdown or reboot may have reached it.
    """
    failures, phase = node.marks.state.failures + 1, phase_of(node)
    cooldown = config.cooldown_time(suspends=is_suspended(node)) if phase is Phase.STOPPING else 0
    pause = max(backoff_pause(failures, config), cooldown)
    changes: dict[str, Any] = {"failures": failures, "backoff_until": now + pause, "failure": failure}
    if phase is Phase.ON:
        return amended(node, **changes)
    if phase is Phase.STOPPING and has_rebooted(node):
        changes["booted_at"] = now
    if prospect:
        changes |= {"may_stop_until": now + pause, "stop_denied": prospect is Prospect.STAYS_ON}
    return _in_service(node, now, {}, **changes)


def backoff_pause(failures: int, config: Config) -> float:
    """Returns for how long a node in service is left alone after so many failures in a row."""
    backoff = config.backoff
    return float(
        min(backoff.initial * 2 ** min(max(failures - 1, 0), 20), max(backoff.maximum, backoff.initial))
    )


def amended(node: Node, **changes: Any) -> NodePatch:
    """Changes the stored state without leaving the phase."""
    state = replace(node.marks.state, **changes)
    return NodePatch(annotations={keys.STATE: state.encode(ready=node.ready)})


def without_surplus_taints(node: Node) -> tuple[Taint, ...] | None:
    """Returns the node's other taints, or None if it has none of ours, so that a patch leaves them alone."""
    others = tuple(taint for taint in node.taints if not taint.key.startswith(keys.SURPLUS_TAINT))
    return others if len(others) < len(node.taints) else None


def _in_service(node: Node, now: float, annotations: _Annotations, **changes: Any) -> NodePatch:
    changes |= {"boot_id": "", "ready_changed": 0, "not_after": 0, "test_wake": False, "resumes": None}
    return _move(node, Phase.ON, now, {**annotations, keys.POWERED_OFF: None}, cordoned=False, **changes)


def _move(
    node: Node,
    phase: Phase,
    now: float,
    annotations: _Annotations | None = None,
    cordoned: bool | None = None,
    **changes: Any,
) -> NodePatch:
    if phase not in NEXT[phase_of(node)]:
        raise ValueError(f"{node.name} cannot go from {phase_of(node)} to {phase}")
    # The label keeps sleepers out of the count by which Kubernetes decides that a zone is failing.
    asleep = phase in (Phase.STOPPING, Phase.OFF) or (phase is Phase.WAKING and not changes["failures"])
    label = node.labels.get(keys.ASLEEP_LABEL)
    labels: dict[str, str | None] = {}
    if asleep and label is None:
        labels[keys.ASLEEP_LABEL] = keys.ASLEEP_LABEL_VALUE
    elif not asleep and label == keys.ASLEEP_LABEL_VALUE:
        labels[keys.ASLEEP_LABEL] = None
    changes = {"awaiting": None, "awaiting_since": 0} | changes
    state = amended(node, phase=phase, since=now, **changes).annotations
    taints = without_surplus_taints(node)
    if phase is Phase.ON and changes.get("may_stop_until") and not changes["stop_denied"]:
        # The scheduler would otherwise prefer it, as the emptiest node.
        taints = (*(node.taints if taints is None else taints), SURPLUS)
    return NodePatch(labels, {**(annotations or {}), **state}, cordoned, taints)
