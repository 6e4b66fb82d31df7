"""What planning gives: actions, a reason for all that stays as it is, and the memory for next time."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from cba_controller.model.actions import Action
from cba_controller.model.constraints import Labels
from cba_controller.model.events import Event
from cba_controller.model.provisioning import ConditionChange
from cba_controller.model.records import Owner
from cba_controller.model.snapshot import PowerCapabilities
from cba_controller.model.verdicts import Verdict


@dataclass(frozen=True, slots=True)
class Rollout:
    """When a DaemonSet's rollout began, when it last moved, and how many pods it had updated then."""

    began: float
    progressed: float
    updated: int


UnhelpfulMachines = Mapping[str, Mapping[str, float]]
"""By workload: the machines that were woken for it and took none of its pods, and when that was seen."""


@dataclass(frozen=True, slots=True)
class GuessMemory:
    """What is known of the pods that a scheduler turns away from nodes on which we see room."""

    unhelpful: UnhelpfulMachines
    waiting: Mapping[str, str] = field(default_factory=dict)
    """By UID, the workload of each pod with no node whose workload is in `unhelpful`."""
    room_since: Mapping[str, float] = field(default_factory=dict)
    """By a pod's UID, since when we have seen room for it."""
    guessed: Mapping[str, str] = field(default_factory=dict)
    """By a pod's UID, the machine that was woken for it on a guess, until that has had its time."""


@dataclass(frozen=True, slots=True)
class Room:
    """Where the pods of a node can go, for a drain that sleepers wake for."""

    machines: tuple[str, ...] = ()
    """Those that its pods need, and that are not in service yet."""
    unplaced: tuple[str, ...] = ()
    """The pods that no machine can take, as `namespace/name`."""
    unplaced_owners: frozenset[Owner] = frozenset()
    """The workloads of which no replica at all has a place on another machine."""


@dataclass(frozen=True, slots=True)
class Ceiling:
    """At most `nodes` of the managed nodes that match `selector` may be on or waking."""

    name: str
    """What sets it, such as `maxNodes of group gpus`."""
    nodes: int
    selector: Labels = field(default_factory=dict)
    until: float = 0
    """When it ends by itself; 0 if it does not."""
    on: int = 0
    """How many count towards it now."""


@dataclass(frozen=True, slots=True)
class WakeMemory:
    """What the scale-up half remembers from one plan to the next."""

    woken_for: Mapping[str, tuple[str, float]] = field(default_factory=dict)
    """By the UID of a Pending pod: the machine that was woken for it, and when."""
    rollouts: Mapping[tuple[str, str], Rollout] = field(default_factory=dict)
    """By a DaemonSet's UID and template generation."""
    sleepers: Mapping[str, PowerCapabilities] = field(default_factory=dict)
    """How each node that is marked off would be woken, in case its Node is deleted."""
    lost: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """By workload: the machines that were woken for it and went down, and when that was seen."""
    guesses: GuessMemory | None = None
    """None until a plan has read what the Nodes' annotations say of earlier guesses."""


@dataclass(frozen=True, slots=True)
class SleepMemory:
    """What the scale-down half remembers from one plan to the next, by node."""

    unneeded_since: Mapping[str, float] = field(default_factory=dict)
    untainted_at: Mapping[str, float] = field(default_factory=dict)
    no_place: Mapping[str, Verdict] = field(default_factory=dict)
    """The nodes found so far whose pods have no place, while that search takes more than one plan."""
    unknown_since: Mapping[str, float] = field(default_factory=dict)
    """Since when we cannot tell whether a node in `unneeded_since` is still unneeded."""


@dataclass(frozen=True, slots=True)
class Memory:
    """What plans remember. It is lost at a restart, which only makes timers begin again."""

    started_at: float
    wake: WakeMemory = WakeMemory()
    sleep: SleepMemory = SleepMemory()


@dataclass(frozen=True, slots=True)
class Plan:
    """The actions to start now, and a verdict on everything that stays as it is."""

    memory: Memory
    actions: tuple[Action, ...] = ()
    nodes: Mapping[str, Verdict] = field(default_factory=dict)
    """By node. Each half of the plan has those that it judged, and the whole plan all."""
    pods: Mapping[str, Verdict] = field(default_factory=dict)
    """For every pod that waits for a node, or is bound to a machine that is off, by `namespace/name`."""
    replacements: Mapping[str, Verdict] = field(default_factory=dict)
    """For every node that asks to be replaced, in the order in which they would go."""
    could_be_off: frozenset[str] = frozenset()
    """Nodes that could all go off together, and have been unneeded for long enough."""
    awaits_load: frozenset[str] = frozenset()
    """Nodes that go off as soon as a fresh reading shows that their load is still low."""
    heir: str = ""
    """The node whose standby should take over the lead, so that the leader's own can sleep."""
    cluster_load: float | None = None
    events: tuple[Event, ...] = ()
    """The Events that apply now. Each is reported once, when it first appears."""
    next_deadline: float = math.inf
    """When time alone would next change this plan."""
    conditions: tuple[ConditionChange, ...] = ()
    """The conditions to set on ProvisioningRequests."""
    room: Mapping[str, Room] = field(default_factory=dict)
    """By node, for each drain that sleepers wake for."""
    ceilings: tuple[Ceiling, ...] = ()
    """Those in force."""
