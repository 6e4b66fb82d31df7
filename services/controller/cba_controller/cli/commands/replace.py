"""`cba replace`: sets the annotations that ask for a node's replacement, and follows the replacement."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

import typer

from cba_controller.cli.arguments import ByLabel, NoWait, OptionalNodes, Targets, Timeout, targets
from cba_controller.cli.client import progress
from cba_controller.cli.client.connection import connect
from cba_controller.cli.client.progress import OpenNodes, OrderProgress, conclude, done, failed, waiting
from cba_controller.cli.client.report import Report
from cba_controller.cli.client.selection import without_control_plane
from cba_controller.cli.client.session import Session
from cba_controller.cli.failure import Failure
from cba_controller.cli.render import output
from cba_controller.cli.render.status_view import explanation
from cba_controller.config.window import format_days, parse_window
from cba_controller.kube.state_store import read_state, update_state
from cba_controller.lifecycle.orders import Activity, activity_of
from cba_controller.lifecycle.scope import is_control_plane
from cba_controller.model import ClusterState, Node, Reason, Step, keys
from cba_controller.status.states import step_name

_WINDOW = typer.Option(metavar="WHEN", help="Only then, as in 02:00-05:00, Sat,Sun or 'Mon-Fri 22:00-06:00'.")
_REQUEST_KEYS = (keys.REPLACE, keys.WINDOW_FROM, keys.WINDOW_TO)
_STAYS = "The request stays until `cba replace --cancel` removes it."
_HALTED = "nothing has turned Ready in its place, so the roll is halted: see `cba replace --resume`"
_PODS_RECOVER_SECONDS = 120


async def replace(
    ctx: typer.Context,
    nodes: OptionalNodes = None,
    selector: ByLabel = None,
    window: Annotated[str | None, _WINDOW] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with a roll that has halted.")] = False,
    cancel: Annotated[bool, typer.Option("--cancel", help="Withdraw the request for these nodes.")] = False,
    no_wait: NoWait = False,
    timeout: Timeout = None,
) -> None:
    """Drain nodes and replace them: a new instance on AWS, a reboot elsewhere."""
    if resume == bool(nodes or selector) or resume + cancel + (window is not None) > 1:
        raise typer.BadParameter(
            "give NODE... or -l SELECTOR with --window, --cancel or neither, or else --resume alone"
        )
    chosen = None if resume else targets(nodes, selector)
    window_annotations = {} if window is None else _window_annotations(window)
    async with connect(ctx.obj) as session:
        if chosen is None:
            await _resume(session)
        elif cancel:
            await _cancel(session, chosen)
        else:
            conclude(session, await _request(session, chosen, window_annotations, no_wait, timeout), _STAYS)


def _window_annotations(window: str) -> dict[str, str]:
    """Days go in front of the opening time, where a release that knows none finds the window closed."""
    try:
        days, opens, closes = parse_window(window)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--window") from None
    opening = f"{format_days(days)} {opens:%I:%M %p}" if days else f"{opens:%I:%M %p}"
    return {keys.WINDOW_FROM: opening, keys.WINDOW_TO: f"{closes:%I:%M %p}"}


async def _cancel(session: Session, chosen: Targets) -> None:
    if chosen.selector:
        nodes = await session.selected_nodes(chosen.selector)
        names = [name for name, node in nodes.items() if keys.REPLACE in node.annotations]
    else:
        names = list(await session.required_nodes(chosen.names))
    await session.annotate(names, {keys.REPLACE: None})
    if not names and not session.json:
        output.say("No such node is marked for replacement.")
    conclude(session, dict.fromkeys(names, done("no longer marked for replacement")))


async def _resume(session: Session) -> None:
    report = await session.report()
    halted = [entry.node for entry in (await read_state(session.api)).replacements if entry.halted]
    if not halted and not report.has_status:
        raise Failure(report.outage)
    await update_state(session.api, ClusterState.resumed)
    output.warn(report.ignores_orders)
    text = f"The roll goes on without a successor to {output.name_list(halted)}."
    output.show_result(session.json, {"resumed": halted}, text if halted else "No roll is halted.")


async def _request(
    session: Session, chosen: Targets, window: Mapping[str, str], no_wait: bool, timeout: float | None
) -> dict[str, OrderProgress]:
    """Marks the nodes for replacement, and returns how that turned out for each."""
    report = await session.report()
    if chosen.selector:
        nodes = without_control_plane(await session.selected_nodes(chosen.selector))
    else:
        nodes = await session.required_nodes(chosen.names)
    if masters := output.name_list([name for name, node in nodes.items() if is_control_plane(node)]):
        raise Failure(f"control-plane and etcd nodes are never replaced: leave out {masters}")
    await session.annotate(nodes, {keys.REPLACE: "true", **window})
    if report.ignores_orders and not no_wait and not window:
        return dict.fromkeys(nodes, failed(f"{report.ignores_orders}. {_STAYS}"))
    if report.ignores_orders or no_wait:
        output.warn(report.ignores_orders)
        return dict.fromkeys(nodes, done("marked for replacement"))
    request = _Request(session, nodes)
    return await progress.follow(session, nodes, request.assess, timeout, request.withdraw)


@dataclass(slots=True)
class _Request:
    """A request for replacements that has been written, and is being followed."""

    session: Session
    before: Mapping[str, Node]
    roll_began: bool = False

    async def assess(self, nodes: OpenNodes, report: Report) -> dict[str, OrderProgress]:
        state = await read_state(self.session.api)
        self.roll_began |= bool(state.replacements)
        return {name: self._assess(self.before[name], nodes[name], state, report) for name in nodes}

    async def withdraw(self, name: str) -> str:
        before = self.before[name]
        await self.session.annotate([name], {key: before.annotations.get(key) for key in _REQUEST_KEYS})
        return _STAYS if before.marks.wants_replacement else "The request was withdrawn."

    def _assess(self, before: Node, node: Node | None, state: ClusterState, report: Report) -> OrderProgress:
        if entry := state.replacement_of(before.uid):
            if entry.step is Step.SETTLING:
                return done("it has been replaced" if entry.instance else "it has rebooted")
            if entry.halted:
                return failed(_HALTED)
            wait = progress.what_it_waits_for(report.nodes.get(entry.node)) if node and node.cordoned else ""
            still_open = waiting(wait or f"replacement step: {step_name(entry)}")
        elif before.provider_id in state.replaced:
            return done("it has been replaced")
        elif node is None or node.uid != before.uid:
            return done("its Node is gone")
        elif not node.marks.wants_replacement:
            rebooted = node.boot_id != before.boot_id
            return done("it has rebooted") if rebooted else failed("somebody has withdrawn the request")
        else:
            still_open = self._in_queue(node, state, report)
        stopped = waiting(f"the controller has stopped acting. {_STAYS}", progress.UNNOTICED_SECONDS)
        return stopped if report.ignores_orders else still_open

    def _in_queue(self, node: Node, state: ClusterState, report: Report) -> OrderProgress:
        """Words the controller's verdict on a replacement that has not begun."""
        queued = next((entry for entry in report.status.roll.queue if entry.node == node.name), None)
        if queued is None:
            return waiting("the controller has yet to take it up", progress.UNNOTICED_SECONDS * 2)
        why = explanation(queued)
        if queued.reason == Reason.OUTSIDE_WINDOW:
            return done(f"marked for replacement; {queued.detail}")
        if queued.reason == Reason.ROLL_HALTED:
            return waiting(f"{why}. {_STAYS}", progress.VERDICT_SETTLES_SECONDS)
        busy = activity_of(node) in (Activity.IN_OPERATION, Activity.SET_ASIDE)
        if busy or queued.reason in (Reason.IN_PROGRESS, Reason.QUEUED, Reason.OWN_NODE):
            return waiting(queued.detail)
        # The pods that an earlier replacement moved use up their budgets for a while.
        # Storage can take hours to recover, so the request is kept even once we stop following it.
        if queued.reason == Reason.BUDGET and self.roll_began:
            return waiting(why) if state.replacements else waiting(f"{why}. {_STAYS}", _PODS_RECOVER_SECONDS)
        return waiting(f"refused by {why}", progress.VERDICT_SETTLES_SECONDS, withdraw=True)
