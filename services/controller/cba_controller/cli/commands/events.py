"""`cba events`: lists what the controller has done lately."""

import time
from typing import Annotated

import typer

from cba_controller.cli.connection import connect
from cba_controller.cli.render import output
from cba_controller.cli.render.output import Row, paragraph
from cba_controller.model.times import format_time
from cba_controller.orders.targets import node_names, unknown_node
from cba_controller.orders.wording import age
from cba_controller.status.schema import EventStatus


async def events(
    ctx: typer.Context,
    node: Annotated[str | None, typer.Argument(metavar="[NODE]", help="Only this node's.")] = None,
) -> None:
    """List what the controller has done and reported lately, oldest first."""
    async with connect(ctx.obj) as session:
        report = await session.required_report()
    found = list(report.status.events)
    if node is not None:
        (name,) = node_names([node])
        found = [event for event in found if event.node == name]
        # A deleted node still has its events.
        if not found and name not in report.nodes:
            raise unknown_node([name], report.nodes)
    output.warn_of(report.caveats)
    if found:
        lines = output.table(["TIME", "AGE", "OBJECT", "REASON"], [*map(_row, found)], "MESSAGE")
    elif report.status.trimmed:
        lines = paragraph("The status has no room for events: see `kubectl get events -A`.")
    else:
        lines = paragraph("No events are on record" + (f" for {node}." if node else "."))
    output.show_result(ctx.obj.json, {"events": found, "stale": report.stale}, lines)


def _row(event: EventStatus) -> Row:
    subject = f"pod/{event.pod}" if event.pod else event.node or "-"
    cells = [format_time(event.at), age(time.time() - event.at), subject, event.reason]
    return Row(cells, event.text, "red" if event.warning else "")
