"""`cba release`: undoes all that we did to the cluster, except on machines that stay off."""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Annotated

import typer
from msgspec.structs import replace

from cba_controller.cli import config_files
from cba_controller.cli.arguments import ControllerConfig, duration_option
from cba_controller.cli.client import progress
from cba_controller.cli.client.connection import connect
from cba_controller.cli.client.progress import OpenNodes, OrderProgress, done, failed, waiting
from cba_controller.cli.client.report import Report
from cba_controller.cli.client.session import Session, in_batches
from cba_controller.cli.render import output
from cba_controller.config.errors import ConfigError
from cba_controller.config.schema import Config
from cba_controller.kube.state_store import update_state
from cba_controller.lifecycle import orders
from cba_controller.lifecycle.orders import Activity, ReleaseStep
from cba_controller.model import Conflict, Node, NodePatch
from cba_controller.status.states import state_of

_KEPT = "It keeps its marks and its MAC, for `cba inventory` and `cba rescue`."
_DEFAULT_TIMEOUT_SECONDS = 15 * 60
_HALT_NOTICED_SECONDS = 15
_EXCEPT = typer.Option("--except", metavar="NODE", help="Leave this machine off. Repeat it, or use commas.")


async def release(
    ctx: typer.Context,
    undo: Annotated[bool, typer.Option("--undo", help="Let the controller work again.")] = False,
    timeout: Annotated[float | None, duration_option("How long to wait for wakes; by default 15m.")] = None,
    config: ControllerConfig = None,
    excepted: Annotated[list[str] | None, _EXCEPT] = None,
) -> None:
    """Before an uninstall: halt power-offs, wake every marked node and remove our marks."""
    if undo and excepted:
        raise typer.BadParameter("--undo takes no --except")
    try:
        settings = Config() if undo else config_files.load(config)
    except ConfigError as error:
        # A config that keeps the controller from starting must not keep it from being uninstalled.
        output.warn(f"the defaults are used, as the config is wrong: {error.problems[0]}")
        settings = Config()
    async with connect(ctx.obj) as session:
        report = await session.report()
        typed = [name for names in excepted or () for name in names.split(",")]
        left_off = tuple(await session.required_nodes(typed)) if typed else ()
        await update_state(session.api, lambda state: replace(state, released=not undo, left_off=left_off))
        if undo:
            text = f"The controller in namespace {session.api.namespace} is free to work."
            output.show_result(session.json, {"released": False}, text)
            return
        output.log(f"Power-offs are halted in namespace {session.api.namespace} until `cba release --undo`.")
        nodes = await session.nodes()
        order = _Release(
            session, settings.node_annotations.mac, nodes, left_off, controller_acted=not report.inactive
        )
        by_node = await progress.follow(session, nodes, order.advance, timeout or _DEFAULT_TIMEOUT_SECONDS)
    progress.conclude(session, by_node, _KEPT)
    if not session.json:
        others = "other " if left_off else ""
        output.say(f"No {others}node is off by our doing, and our marks are removed.")


@dataclass(slots=True)
class _Release:
    """Unmarks each node as soon as it is ready for that, while the controller wakes the rest."""

    session: Session
    mac_key: str
    before: Mapping[str, Node]
    left_off: Collection[str]
    controller_acted: bool
    started_at: float = field(default_factory=time.monotonic)

    async def advance(self, nodes: OpenNodes, report: Report) -> dict[str, OrderProgress]:
        inactive = report.inactive
        if not inactive and not report.status.released:
            # Until it knows, the controller could begin a power-off, or write back what we remove.
            if time.monotonic() - self.started_at < _HALT_NOTICED_SECONDS:
                return dict.fromkeys(nodes, waiting(""))
            inactive = "the controller does not answer: check its pod"
        results = await in_batches(self._advance_node(node, report, inactive) for node in nodes.values())
        return dict(zip(nodes, results, strict=True))

    async def _advance_node(self, node: Node | None, report: Report, inactive: str) -> OrderProgress:
        if node is None:
            return done("")
        before, state = self.before[node.name], state_of(node)[0]
        step = orders.release_step(before, node, time.time(), controller_acts=not inactive)
        if step is ReleaseStep.NEWER_FORMAT:
            return failed(f"{node.marks.unreadable}: use a newer cba. {_KEPT}")
        if step is ReleaseStep.MAY_STILL_STOP:
            return done(f"it is on, but a shutdown that it ignored may still take effect. {_KEPT}")
        if step is ReleaseStep.UNMARK:
            if (patch := orders.unmarking(node, self.mac_key)) != NodePatch():
                try:
                    await self.session.cluster.patch_node(node.name, node.version, patch)
                except Conflict:
                    return waiting("")
            return done("" if orders.activity_of(before) is Activity.IN_SERVICE else "it is back in service")
        if node.name in self.left_off and orders.activity_of(node) is not Activity.IN_OPERATION:
            return done(f"it is left off. {_KEPT}")
        if inactive and self.controller_acted:
            text = f"it stays {state}, as the controller has stopped. {_KEPT}"
            return waiting(text, progress.UNNOTICED_SECONDS)
        if inactive:
            return failed(f"it stays {state}, as {inactive}. {_KEPT}")
        power = report.nodes[node.name].wiring if node.name in report.nodes else None
        if not node.ready and power and power.cannot_wake:
            return waiting(f"it stays off, as {power.cannot_wake}. {_KEPT}", progress.VERDICT_SETTLES_SECONDS)
        if step is ReleaseStep.WAKE_FAILED:
            return failed(f"it stays off: {node.history.failure}. {_KEPT}")
        return waiting(state)
