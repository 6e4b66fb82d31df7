"""Carries out `cba on` for a machine that is down, though we did not switch it off."""

from cba_controller.lifecycle import transitions
from cba_controller.lifecycle.orders import has_open_wake_order
from cba_controller.model import EventReason, Node, NodePatch, Phase, Trigger
from cba_controller.operations.context import OperationContext, Superseded
from cba_controller.operations.liveness import confirm_not_stopping
from cba_controller.operations.wake import send_until


class WakeOnOrder:
    """One wake of a node that stays in the phase `on`, so that its cordon is never ours to lift.

    The order stays open until its outcome is stored, so the next leader takes it up after a crash.
    """

    def __init__(self, context: OperationContext, name: str) -> None:
        self._context = context
        self._name = name

    async def run(self) -> None:
        context = self._context
        await confirm_not_stopping(context, context.cached(self._name, Phase.ON))
        if await context.exceeds_ceiling(self._name):
            raise Superseded
        order = (await context.write(self._name, [Phase.ON], self._intent)).marks.hold_id
        context.emit(EventReason.WAKE_STARTED, self._name, "it is being woken: it is down, and held on")

        def is_up(node: Node) -> bool:
            if not node.ready and node.marks.hold_id != order:
                raise Superseded
            return node.ready

        failure = await send_until(context, self._name, Phase.ON, is_up)

        def outcome(node: Node) -> NodePatch:
            booted_at = node.marks.state.booted_at if failure else context.now
            return transitions.amended(
                node,
                hold_seen=order,
                hold_begun="",
                failure=failure,
                booted_at=booted_at,
                woken_for_test=False,
                failures=0,
                backoff_until=0,
            )

        await context.write(self._name, [Phase.ON], outcome)
        if failure:
            context.emit(EventReason.WAKE_FAILED, self._name, f"{failure}; `cba on {self._name}` tries again")
        else:
            context.emit(EventReason.WOKE, self._name, "it is Ready again")

    def _intent(self, node: Node) -> NodePatch:
        now = self._context.now
        if node.ready or not has_open_wake_order(node, now):
            raise Superseded
        return transitions.amended(node, cause=Trigger.HOLD, woken_at=now, hold_begun=node.marks.hold_id)
