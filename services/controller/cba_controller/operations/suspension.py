"""Follows a machine that may have been told to suspend, until it is suspended, in service or failed."""

from cba_controller.config.values import format_duration
from cba_controller.lifecycle import evidence, transitions
from cba_controller.lifecycle.evidence import Prospect
from cba_controller.model import EventReason, HostState, Phase, PowerCapabilities
from cba_controller.operations.context import Abort, OperationContext, SuspendFailed
from cba_controller.operations.liveness import Heartbeat, ask_host
from cba_controller.operations.shutdown import Shutdown, set_aside, stop_timers

_BRIEF_SILENCE = 3
_LOOK_AGAIN_AFTER = 1


class Suspension:
    """The wait after a suspend request. It does not wait for NotReady, which takes most of a minute."""

    def __init__(
        self, context: OperationContext, name: str, *, sent: bool = False, trouble: str = ""
    ) -> None:
        """`sent` means that we know a request went out, and `trouble` is why it got no clear answer."""
        self._context = context
        self._name = name
        self._accepted = sent and not trouble
        self._trouble = f" ({trouble})" if trouble else ""

    async def follow(self) -> None:
        """Returns once it is suspended or failed. Raises Abort if the node is to return to service."""
        context, clock = self._context, self._context.clock
        power = context.snapshot().wiring_of(self._name)
        timeout, overtime = stop_timers(context, self._name, power)
        heartbeat, alive_at = Heartbeat(context, self._name), clock.monotonic()
        while evidence.is_suspended(node := context.cached(self._name, Phase.STOPPING)):
            late = timeout.expired
            prospect, host = await ask_host(context, node)
            asked_at = clock.monotonic()
            beaten = await heartbeat.has_beaten()
            if host is not HostState.SILENT or beaten:
                alive_at = clock.monotonic()
            elif asked_at - alive_at >= self._silence_needed(power):
                return await self._mark_suspended()
            if node.ready and host is HostState.RESUMED:
                raise self._failure("it resumed straight after its suspend", prospect)
            if node.ready and late and host is not HostState.SILENT and prospect is not Prospect.STOPPING:
                waited = format_duration(power.shutdown_timeout)
                raise self._failure(
                    f"it is still running {waited} after its suspend{self._trouble}", prospect
                )
            if overtime.expired:
                failure = (
                    f"it is neither suspended nor known to stay on, long after its suspend{self._trouble}"
                )
                return await set_aside(context, self._name, failure)
            await clock.sleep(max(_LOOK_AGAIN_AFTER, context.tick))
        return await Shutdown(context, self._name).follow()  # It has lost its power, and booted.

    def _silence_needed(self, power: PowerCapabilities) -> float:
        """A magic packet that comes too early is harmless, and is sent again. Another start may not be."""
        settle = min(self._context.config.shutdown_settle_time, power.shutdown_timeout / 2)
        return min(settle, _BRIEF_SILENCE) if self._accepted and power.on_driver == "wol" else settle

    def _failure(self, why: str, prospect: Prospect) -> Abort:
        """The machine is blamed only if it is known to have taken the request."""
        if self._accepted:
            return SuspendFailed(why, prospect)
        return Abort(EventReason.SHUTDOWN_FAILED, why, prospect=prospect)

    async def _mark_suspended(self) -> None:
        context = self._context
        await context.write(
            self._name,
            [Phase.STOPPING],
            lambda node: transitions.off(node, context.now, answered=self._accepted),
        )
        context.emit(EventReason.POWERED_OFF, self._name, "it is suspended")
        await context.note_power_change(suspends=True)
