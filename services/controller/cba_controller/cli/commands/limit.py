"""`cba limit`: caps how many managed nodes are on, as an order that outlasts restarts."""

import sys
import time
from typing import Annotated

import typer
from msgspec.structs import replace

from cba_controller.cli.arguments import duration_option
from cba_controller.cli.client.connection import connect
from cba_controller.cli.client.report import Report
from cba_controller.cli.client.session import Session
from cba_controller.cli.client.snapshot import as_controller_sees_it
from cba_controller.cli.failure import Failure
from cba_controller.cli.render import output
from cba_controller.config.published import from_published
from cba_controller.kube.state_store import update_state
from cba_controller.model import Limit
from cba_controller.model.times import format_time
from cba_controller.policy.forcing import force
from cba_controller.status.banners import ceiling_note

_MOST_FORCED = 5000
"""So many names of nodes and workloads leave room in the state ConfigMap."""


async def limit(
    ctx: typer.Context,
    nodes: Annotated[int | None, typer.Option(min=0, metavar="N", help="The most that may be on.")] = None,
    lifetime: Annotated[float | None, duration_option("Let it expire after this, as in 2h.", "--for")] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Lift the limit.")] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Stop pods if need be. Lists them, and asks.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="With --force: do not ask.")] = False,
) -> None:
    """Cap how many managed nodes are on, as while a UPS is on battery. Alone, it shows the ceilings."""
    if clear and (nodes is not None or lifetime or force):
        raise typer.BadParameter("--clear takes no --nodes, --for or --force")
    if nodes is None and (lifetime or force):
        raise typer.BadParameter("give --nodes N as well")
    if yes and not force:
        raise typer.BadParameter("--yes answers the question that --force asks, so give both or neither")
    async with connect(ctx.obj) as session:
        # Without a status there is no telling whether this is the controller's namespace.
        report = await session.required_report()
        if nodes is None and not clear:
            _show(session, report)
            return
        order = None if nodes is None else Limit(nodes)
        if order and force:
            order = await _with_consent(session, report, order, asks=not yes)
        if order and lifetime:
            order = replace(order, until=time.time() + lifetime)
        await update_state(session.api, lambda state: replace(state, limit=order))
    output.warn(report.ignores_orders and f"the order is stored, but {report.ignores_orders}")
    output.show_result(session.json, {"limit": order}, _confirmation(order))


def _show(session: Session, report: Report) -> None:
    for caveat in report.caveats:
        output.log(caveat, "yellow")
    if session.json:
        output.show_json({"ceilings": report.status.ceilings, "stale": report.stale})
    else:
        notes = [ceiling_note(ceiling) for ceiling in report.status.ceilings]
        for note in notes or ["No ceiling is in force. `cba limit --nodes N` sets one."]:
            output.say(note)


def _confirmation(order: Limit | None) -> str:
    if order is None:
        return "The limit is lifted. Any maxNodes in the config still holds."
    until = format_time(order.until) if order.until else "`cba limit --clear`"
    how = "as the safety rules allow" + (", and the listed pods are stopped" if order.forced_nodes else "")
    return (
        f"At most {output.counted(order.nodes, 'managed node')} may be on until {until}. "
        f"Any more go off {how}; `cba status` says why a node stays on."
    )


async def _with_consent(session: Session, report: Report, order: Limit, *, asks: bool) -> Limit:
    """Lists the pods that the limit would stop, and returns it with them if the user agrees."""
    if report.stale or not report.status.config:
        cause = report.stale or "the controller is of an older release"
        raise Failure(f"the pods that --force would stop cannot be listed, as {cause}")
    snapshot = await as_controller_sees_it(session, report)
    forced, stopped, staying = force(order, snapshot, from_published(report.status.config), time.time())
    if len(forced.forced_nodes) + len(forced.forced_workloads) > _MOST_FORCED:
        raise Failure(f"--force would stop over {_MOST_FORCED:,} nodes and workloads: lower it in steps")
    for name, verdict in staying.items():
        output.warn(f"{name} stays on even by force: {verdict.problem}")
    if not stopped:
        output.log("No pod has to be stopped by force.")
        return forced
    output.log(f"This stops {output.counted(len(stopped), 'pod')}. Their work may be lost:", "bold")
    for pod in stopped:
        output.log(f"  {pod.key}  on {pod.node}  ({pod.owner_kind or 'no controller'})")
    if asks:
        output.log("Stop them? [y/N]")
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise Failure("nothing was changed. Answer y, add --yes, or leave out --force")
    return forced
