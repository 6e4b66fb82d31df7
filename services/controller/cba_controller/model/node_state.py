"""What our annotations on a Node say: its stored state, its hold, and whether it is marked off."""

from enum import StrEnum

from msgspec import Struct, json
from msgspec.structs import replace

from cba_controller.model.constraints import Labels, Resources
from cba_controller.model.keys import HOLD, HOLD_SINCE, HOLD_UNTIL, POWERED_OFF, REPLACE, STATE, is_true
from cba_controller.model.times import Time, parse_time
from cba_controller.model.versions import NewerFormat, decode_versioned
from cba_shared.text import quoted

NODE_STATE_VERSION = 1


class Phase(StrEnum):
    """Where a node is in a power operation. In every phase but ON, its cordon is ours."""

    ON = "on"
    DRAINING = "draining"
    DRAINED = "drained"
    STOPPING = "stopping"
    OFF = "off"
    WAKING = "waking"
    FAILED = "failed"
    REPLACING = "replacing"


class Trigger(StrEnum):
    """Why an operation began."""

    NONE = "none"
    IDLE = "idle"
    HOLD = "hold"
    DRAIN = "drain"
    TEST = "test"
    MINIMUM = "minimum"
    SPARE = "spare"
    PENDING_PODS = "pending-pods"
    LOAD = "load"
    FORCE = "force"
    ROTATION = "rotation"
    ROLLOUT = "rollout"
    RETRY = "retry"
    REPLACEMENT = "replacement"
    PLUGIN = "plugin"
    CEILING = "ceiling"
    FORCED_LIMIT = "forced-limit"
    EXCHANGE = "exchange"


SHEDDING = frozenset({Trigger.CEILING, Trigger.FORCED_LIMIT})
"""The triggers of a power-off that brings the cluster under a ceiling."""


class Wait(StrEnum):
    """What a cordoned node waits for before its first eviction, in this order."""

    BINDINGS = "bindings"
    """Pods that the scheduler was already placing when the cordon came."""
    WORK = "work"
    """The end of the pods that may not be evicted."""
    ROOM = "room"
    """The machines that its other pods need."""


class Hold(StrEnum):
    """An operator's order for one node."""

    ON = "on"
    OFF = "off"
    DRAIN = "drain"
    CYCLE = "cycle"


class NodeState(Struct, frozen=True, gc=False, rename="camel", omit_defaults=True):
    """The JSON in the `cba.dev/state` annotation."""

    version: int
    phase: Phase = Phase.ON
    since: Time = 0
    cause: Trigger = Trigger.NONE
    boot_id: str = ""
    """The boot that was told to stop."""
    ready_changed: float = 0
    """When that boot turned Ready, by the node's own clock."""
    not_after: Time = 0
    """Until then, a shutdown that was sent may still be accepted."""
    woken_at: Time = 0
    booted_at: Time = 0
    capacity: Resources = {}
    """Allocatable before it slept."""
    test_wake: bool = False
    wakes: bool | None = None
    """Whether its last wake worked; None if it has had none."""
    failures: int = 0
    backoff_until: Time = 0
    failure: str = ""
    may_stop_until: Time = 0
    """Set after a shutdown that seemed to do nothing. If the node dies before this time, it is marked off."""
    hold_seen: str = ""
    """The `on` hold that has been acted on. Each clears a back-off, or wakes a node that is down, once."""
    woken_for_rollout: bool = False
    """Its last wake was for a DaemonSet's rollout. Unlike `cause`, this outlasts the next power-off."""
    woken_for_test: bool = False
    """It last came up by a test wake, so no work is expected on it."""
    hold_begun: str = ""
    """The `on` hold for which a node that is down, but not marked off, is being woken since `woken_at`."""
    stop_denied: bool = False
    """Its host has said that it is not shutting down, so plans may count on it before `may_stop_until`."""
    labels: Labels = {}
    """The labels that programs had given it when it was last drained."""
    taints: tuple[str, ...] | None = None
    """The keys of the taints that it had then. None if that was not recorded."""
    awaiting: Wait | None = None
    awaiting_since: Time = 0
    """When `awaiting` last changed. Once that is None, `drain.timeout` runs from here."""
    boot_seconds: int = 0
    """How long it took from its last wake from off until it could take pods. 0 if that is not known."""
    resume_seconds: int = 0
    """The same, from a suspend."""
    resumes: int | None = None
    """Set if it was told to suspend: how often that boot had resumed by then."""
    resumed: bool = False
    """It last came back by a resume, and not by a boot."""
    stop_failed: bool = False
    """Its last shutdown or suspend failed, and it has not gone off since."""
    woken_for: str = ""
    """Why we woke it, to show to people. Empty if it came up in another way."""
    suspend_phase: Phase | None = None
    shed_cause: Trigger | None = None
    """These two are only in the JSON, where they stand in for `phase` and `cause`: see `encode`."""

    def encode(self, *, ready: bool) -> str:
        """Returns the JSON for a Node that is Ready, or not.

        A suspended machine's Node can be Ready in any phase. The first release believes Ready in all but
        `stopping`, and would uncordon it. So that is the phase that it is shown. Nor can it read the
        causes in `SHEDDING`, for which it is shown `idle`, whose rules are the strictest.
        """
        state = replace(self, cause=Trigger.IDLE, shed_cause=self.cause) if self.cause in SHEDDING else self
        if ready and self.resumes is not None and self.phase is not Phase.STOPPING:
            state = replace(state, phase=Phase.STOPPING, suspend_phase=self.phase)
        return json.encode(state).decode()

    @classmethod
    def decode(cls, text: str) -> "NodeState":
        """Raises ValueError for damaged JSON or a newer format."""
        state = decode_versioned(text, cls, NODE_STATE_VERSION)
        if state.shed_cause:
            state = replace(state, cause=state.shed_cause, shed_cause=None)
        return replace(state, phase=state.suspend_phase, suspend_phase=None) if state.suspend_phase else state


class NodeAnnotations(Struct, frozen=True, gc=False):
    """What our annotations on one Node say, once parsed."""

    state: NodeState = NodeState(NODE_STATE_VERSION)
    off_since: float | None = None
    """When it was marked off: None if it is not, and 0 if the mark holds no time."""
    hold: Hold | None = None
    hold_until: float | None = None
    hold_id: str = ""
    wants_replacement: bool = False
    unreadable: str = ""
    """Why the stored state cannot be read. Such a node may be woken, and nothing else."""
    newer_format: bool = False
    problems: tuple[str, ...] = ()

    @classmethod
    def read(cls, annotations: Labels) -> "NodeAnnotations":
        """Parses the annotations. What cannot be read is named in `problems`, and never raises."""
        state, unreadable, newer_format = NodeState(NODE_STATE_VERSION), "", False
        if STATE in annotations:
            try:
                state = NodeState.decode(annotations[STATE])
            except ValueError as error:
                unreadable = f"annotation {STATE} cannot be read: {error}"
                newer_format = isinstance(error, NewerFormat)
        hold, until, problem = _read_hold(annotations)
        mark = annotations.get(POWERED_OFF)
        return cls(
            state=state,
            off_since=None if mark is None else parse_time(mark) or 0,
            hold=hold,
            hold_until=until,
            hold_id="|".join(annotations.get(key, "") for key in (HOLD, HOLD_SINCE, HOLD_UNTIL))
            if hold
            else "",
            wants_replacement=is_true(annotations.get(REPLACE)),
            unreadable=unreadable,
            newer_format=newer_format,
            problems=tuple(text for text in (unreadable, problem) if text),
        )

    def hold_at(self, now: float) -> Hold | None:
        """Returns the node's hold, unless it has expired by `now`."""
        return self.hold if self.hold_until is None or now < self.hold_until else None


def _read_hold(annotations: Labels) -> tuple[Hold | None, float | None, str]:
    """Returns the hold, its end and any problem. One that cannot be read counts as `on`, which is safe."""
    text = annotations.get(HOLD, "").strip().lower()
    if text in ("", "auto"):
        return None, None, ""
    if text not in tuple(Hold):
        typed = quoted(annotations[HOLD])
        return Hold.ON, None, f"annotation {HOLD} is {typed}, not one of {', '.join(Hold)}: held on"
    if HOLD_UNTIL not in annotations:
        return Hold(text), None, ""
    until = parse_time(annotations[HOLD_UNTIL])
    if until is None:
        return Hold.ON, None, f"annotation {HOLD_UNTIL} is not a time like 2030-01-31T18:00:00Z: held on"
    return Hold(text), until, ""
