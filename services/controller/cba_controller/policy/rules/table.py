"""The one ordered table of rules, and the functions that ask it."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from cba_controller.model import SHEDDING, Node, Trigger, Verdict
from cba_controller.policy.context import PlanContext
from cba_controller.policy.removal import RemovalSimulator
from cba_controller.policy.rules import capacity, node, pods, replacement, storage
from cba_controller.policy.rules.rule import Candidate, Response, Rule, Stage

ANY = frozenset(Trigger)
REPLACEMENT = {Trigger.REPLACEMENT}
SCALE_DOWN = ANY - REPLACEMENT
POWER_OFF = SCALE_DOWN - {Trigger.DRAIN}
IDLE = {Trigger.IDLE}
EXCHANGE = {Trigger.EXCHANGE}
TEST = {Trigger.TEST}
CEILING, FORCED = {Trigger.CEILING}, {Trigger.FORCED_LIMIT}
UNLESS_SHEDDING = POWER_OFF - SHEDDING

PLAN, PACKING, HARD_OFF = {Stage.PLAN}, {Stage.PACKING}, {Stage.HARD_OFF}
QUIET = {Stage.PACKING, Stage.ROTATION}
UNCORDONED, PREPARE = {Stage.PLAN, Stage.CORDON}, {Stage.PREPARE}
AT_REST = UNCORDONED | {Stage.DRAIN, Stage.LAST_LOOK}
EACH_STEP = AT_REST | {Stage.EVICTION}
ALWAYS = EACH_STEP | PREPARE | {Stage.WAIT}
REQUEST = ALWAYS | {Stage.REQUEST}

RULES = (
    # Is it still asked for?
    Rule(node.hold_changed, SCALE_DOWN, ALWAYS - PLAN, Response.CALL_OFF),
    Rule(capacity.ceiling_lifted, SHEDDING, EACH_STEP - PLAN, Response.CALL_OFF),
    Rule(capacity.no_ceiling_is_full, EXCHANGE, EACH_STEP - PLAN, Response.CALL_OFF),
    Rule(replacement.switched_off, REPLACEMENT, REQUEST, Response.CALL_OFF),
    Rule(replacement.withdrawn, REPLACEMENT, REQUEST, Response.CALL_OFF),
    Rule(node.control_plane, REPLACEMENT, REQUEST, Response.CALL_OFF),
    Rule(node.off_limits, REPLACEMENT, REQUEST, Response.CALL_OFF),
    Rule(node.held_on, REPLACEMENT, REQUEST, Response.CALL_OFF),
    Rule(node.marked_to_stay, REPLACEMENT, REQUEST, Response.CALL_OFF),
    Rule(replacement.outside_window, REPLACEMENT, REQUEST, Response.CALL_OFF),
    # A drain is not undone on the word of a stale cache.
    Rule(node.stale_cache, ANY, ALWAYS - PLAN, Response.WAIT),
    # What only a person or a change of config can lift
    Rule(node.off_limits, SCALE_DOWN, ALWAYS | PACKING | HARD_OFF),
    Rule(node.unmanaged, POWER_OFF, ALWAYS | PACKING),
    Rule(node.damaged_state, ANY, ALWAYS | PACKING | HARD_OFF),
    Rule(node.control_plane, SCALE_DOWN, ALWAYS | PACKING | HARD_OFF),
    Rule(node.cordoned_by_others, ANY, ALWAYS | PACKING),
    Rule(node.released, ANY, ALWAYS | PACKING | HARD_OFF, Response.CALL_OFF),
    Rule(node.other_tool_at_work, ANY, ALWAYS | PACKING | HARD_OFF),
    Rule(node.runs_leader, SCALE_DOWN, ALWAYS | PACKING | HARD_OFF, Response.CALL_OFF),
    Rule(node.not_ready, SCALE_DOWN, ALWAYS | PACKING),
    Rule(node.held_on, SCALE_DOWN, ALWAYS | PACKING | HARD_OFF, Response.CALL_OFF),
    Rule(node.marked_to_stay, SCALE_DOWN, ALWAYS | PACKING | HARD_OFF, Response.CALL_OFF),
    Rule(node.forced_on, UNLESS_SHEDDING, ALWAYS | PACKING),
    # Would it come back?
    Rule(node.agents_still_starting, IDLE, PLAN),
    Rule(node.cannot_be_switched, POWER_OFF, ALWAYS - PREPARE | PACKING),
    Rule(node.wakes_in_doubt, POWER_OFF - TEST, ALWAYS | PACKING),
    # What passes by itself
    Rule(node.stale_cache, ANY, PLAN | HARD_OFF, Response.WAIT),
    Rule(node.roll_under_way, POWER_OFF, ALWAYS - PREPARE, Response.CALL_OFF),
    Rule(node.wake_cannot_be_sent, POWER_OFF, ALWAYS - PREPARE),
    Rule(node.set_back, ANY, PLAN),
    Rule(node.backing_off, ANY - TEST, ALWAYS | HARD_OFF),
    Rule(node.just_booted, IDLE, ALWAYS),
    Rule(node.just_started_by_hand, EXCHANGE, PLAN),
    Rule(node.needed_for_rollout, IDLE | EXCHANGE, PLAN),
    Rule(capacity.node_busy, IDLE | EXCHANGE, PLAN | {Stage.ROTATION}),
    Rule(capacity.too_busy_to_pack, IDLE, PACKING),
    Rule(capacity.load_unknown, IDLE, PLAN | QUIET),
    Rule(capacity.search_exhausted, SCALE_DOWN, PLAN),
    Rule(replacement.cannot_reboot, REPLACEMENT, ALWAYS - PREPARE),
    # What runs on it
    Rule(pods.holds_storage, ANY, ALWAYS),
    Rule(pods.not_evictable, ANY, ALWAYS),
    Rule(pods.work_unfinished, ANY, ALWAYS - UNCORDONED, Response.WAIT),
    Rule(replacement.no_machine_for_controller, REPLACEMENT, UNCORDONED),
    Rule(replacement.strands_controller, REPLACEMENT, EACH_STEP - UNCORDONED),
    Rule(storage.another_is_replaced, REPLACEMENT, UNCORDONED, Response.CALL_OFF),
    Rule(storage.still_recovering, REPLACEMENT, UNCORDONED, Response.CALL_OFF),
    Rule(pods.budget_forbids, SCALE_DOWN, PLAN),
    Rule(pods.budget_outlasts_cordon, REPLACEMENT, PLAN),
    # No other pod is moved for a drain that a budget may yet defeat.
    Rule(pods.budget_forbids, REPLACEMENT, {Stage.DRAIN}, Response.WAIT),
    # Can the other nodes do without it?
    Rule(capacity.below_minimum, UNLESS_SHEDDING - EXCHANGE, EACH_STEP | PACKING),
    Rule(capacity.last_relay, POWER_OFF, EACH_STEP),
    Rule(capacity.load_unknown, UNLESS_SHEDDING, EACH_STEP, Response.WAIT),
    Rule(capacity.usage_unknown, UNLESS_SHEDDING, EACH_STEP, Response.WAIT),
    Rule(capacity.usage_unknown, IDLE, PACKING),
    Rule(capacity.eats_into_buffer, IDLE | EXCHANGE, AT_REST),
    Rule(capacity.work_would_not_fit, IDLE, PACKING),
    Rule(capacity.node_busy, IDLE | EXCHANGE, AT_REST - PLAN),
    Rule(capacity.cluster_busy, IDLE, AT_REST | QUIET),
    Rule(capacity.would_wake_again, IDLE, AT_REST),
    Rule(capacity.plugin_objects, IDLE | CEILING | EXCHANGE, AT_REST),
    Rule(capacity.pods_have_no_place, SCALE_DOWN - FORCED, EACH_STEP),
    Rule(pods.could_land_on_sleeper, ANY, EACH_STEP, Response.CALL_OFF),
    Rule(capacity.too_few_spares, IDLE, EACH_STEP),
)
"""The first rule that objects gives the verdict."""


class Objection(NamedTuple):
    verdict: Verdict
    response: Response


@cache
def rules_for(trigger: Trigger, stage: Stage) -> Sequence[Rule]:
    return [rule for rule in RULES if trigger in rule.triggers and stage in rule.stages]


class RuleChecker:
    """Asks the table about one node after another, each without the nodes that were removed before it."""

    def __init__(self, context: PlanContext, *, keeps_room: bool = True) -> None:
        """Without `keeps_room`, pods that have no node yet hold no node on: a ceiling outranks them."""
        self._context = context
        self.removal = RemovalSimulator(context, keeps_room=keeps_room)

    def candidate(self, subject: Node, trigger: Trigger) -> Candidate:
        return Candidate(subject, trigger, self._context, self.removal)

    def objection(self, subject: Node, trigger: Trigger, stage: Stage) -> Objection | None:
        """Returns the first objection to draining this node, or None."""
        candidate = self.candidate(subject, trigger)
        for rule in rules_for(trigger, stage):
            if verdict := rule.check(candidate):
                self._context.requeue_at(verdict.until)
                return Objection(verdict, rule.response)
        return None

    def verdict(self, subject: Node, trigger: Trigger, stage: Stage) -> Verdict | None:
        objection = self.objection(subject, trigger, stage)
        return objection.verdict if objection else None

    def try_remove(self, subject: Node, trigger: Trigger, stage: Stage = Stage.PLAN) -> Verdict | None:
        """Removes the node from the model of the cluster, or returns why it must stay."""
        if (verdict := self.verdict(subject, trigger, stage)) is None:
            self.removal.remove(subject, trigger)
        return verdict
