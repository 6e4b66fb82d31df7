"""Wakes a machine that has been off for too long. Ordinary scale-down retires another one later."""

from collections.abc import Iterator

from cba_controller.config.values import format_duration
from cba_controller.model import Phase, Trigger
from cba_controller.policy.context import PlanContext
from cba_controller.policy.rules.rule import Stage
from cba_controller.policy.rules.table import RuleChecker
from cba_controller.policy.scale_up.demand import Demand, WakeRequest
from cba_controller.policy.scale_up.pool import SleeperPool


def rotation(context: PlanContext, pool: SleeperPool) -> Iterator[Demand]:
    """Yields the machine that has been off longest. It is asked only by a plan with nothing else to do."""
    config, snapshot = context.config, context.snapshot
    longest = config.rotation.max_powered_off_duration
    if not config.rotation.enabled or longest is None or snapshot.stale:
        return
    if any(not entry.halted for entry in snapshot.state.replacements):
        return
    if context.in_phase(Phase.DRAINING, Phase.STOPPING, Phase.WAKING) or context.initializing:
        return
    exempt = config.rotation.exempt_label
    node = next((n for n in pool.longest_off_first if n.labels.get(exempt, "false").lower() == "false"), None)
    if node is None or len(context.managed_schedulable) + 1 <= (config.min_nodes or 0):
        return
    rules = RuleChecker(context)
    too_busy = (rules.verdict(other, Trigger.IDLE, Stage.ROTATION) for other in context.managed_schedulable)
    if not (config.load_average_strategy.enabled and all(too_busy)):
        why = f"it has been off for over {format_duration(longest)}"
        yield WakeRequest(Trigger.ROTATION, node, why, (node.marks.off_since or 0) + longest)
