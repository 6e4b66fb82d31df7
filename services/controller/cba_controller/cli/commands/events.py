"""`cba events`: lists what the controller has done lately."""

import time
from typing import Annotated

import typer

from cba_controller.cli.connection import connect
from cba_controller.cli.render import output
from cba_controller.cli.render.output import Row
from cba_controller.model.times import format_time
from cba_controller.orders.targets import node_names, unknown_node
from cba_controller.orders.wording import age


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
    if ctx.obj.json:
        output.show_json({"events": found, "stale": report.stale})
    elif found:
        now = time.time()
        rows = [
            Row(
                [
                    format_time(event.at),
                    age(now - event.at),
                    f"pod/{event.pod}" if event.pod else event.node or "-",
                    event.reason,
                ],
                event.text,
                "red" if event.warning else "",
            )
            for event in found
        ]
        output.show(output.table(["TIME", "AGE", "OBJECT", "REASON"], rows, "MESSAGE"))
    elif report.status.trimmed:
        output.say("The status has no room for events: see `kubectl get events -A`.")
    else:
        output.say("No events are on record" + (f" for {node}." if node else "."))
