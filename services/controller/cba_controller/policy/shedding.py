"""Chooses the nodes that go off to bring the cluster under its ceilings."""

from cba_controller.lifecycle.orders import trigger_for
from cba_controller.model import Ceiling, DrainTrigger, Node, Verdict
from cba_controller.policy.ceilings import LIMIT, once_drains_end
from cba_controller.policy.context import PlanContext
from cba_controller.policy.rules.table import RuleChecker


class Shedding:
    """The nodes that are to go, emptiest first, and why others stay although a ceiling is exceeded."""

    def __init__(self, context: PlanContext) -> None:
        self._context = context
        self.due: dict[str, tuple[DrainTrigger, Ceiling]] = {}
        self.verdicts: dict[str, Verdict] = {}
        headroom = once_drains_end(context)
        if not headroom.is_exceeded:
            return
        limit = context.snapshot.state.limit_at(context.now)
        self._forced = limit.forced_nodes if limit else frozenset()
        rules = RuleChecker(context, keeps_room=False)
        for node in sorted(context.managed_schedulable, key=self._rank):
            ceiling = headroom.exceeded_with(node)
            if ceiling and trigger_for(node, context.now) in (DrainTrigger.IDLE, DrainTrigger.HOLD):
                may_force = node.name in self._forced and ceiling.name == LIMIT
                trigger = DrainTrigger.FORCED_LIMIT if may_force else DrainTrigger.CEILING
                if verdict := rules.try_remove(node, trigger):
                    self.verdicts[node.name] = verdict
                else:
                    self.due[node.name] = (trigger, ceiling)
                    headroom.remove(node)
        nodes = context.snapshot.nodes
        self.verdicts = {n: v for n, v in self.verdicts.items() if headroom.exceeded_with(nodes[n])}

    def _rank(self, node: Node) -> tuple[object, ...]:
        """A node that is held off goes first, and one whose pods would be stopped by force goes last."""
        context = self._context
        return (
            trigger_for(node, context.now) is not DrainTrigger.HOLD,
            node.name in self._forced,
            context.sleep_order(node),
            node.name,
        )
