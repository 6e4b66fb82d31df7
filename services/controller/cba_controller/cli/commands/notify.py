"""`cba notify --test`: sends a message to each receiver of notifications."""

import asyncio
import secrets
import time
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace

from cba_controller.cli import config_files
from cba_controller.cli.arguments import file_option
from cba_controller.cli.connection import connect
from cba_controller.cli.options import Options
from cba_controller.cli.render import output
from cba_controller.kube.state_store import read_state, update_state
from cba_controller.model import Delivery, NotificationTest
from cba_controller.notifications.notifier import send_test
from cba_controller.orders.failure import Failure

_PATIENCE_SECONDS = 75
_CONFIG = file_option("Send from here, to the receivers in this config. By default the controller sends.")


async def notify(
    ctx: typer.Context,
    test: Annotated[bool, typer.Option("--test", help="Send a test message to each receiver.")] = False,
    config: Annotated[Path | None, _CONFIG] = None,
) -> None:
    """Try the receivers of notifications."""
    if not test:
        raise typer.BadParameter("give --test to send a message to each receiver")
    settings = config_files.load(config).notifications
    is_local = config or settings.urls or settings.urls_file
    results = await (send_test(settings) if is_local else _ask_controller(ctx.obj))
    if not results:
        raise Failure("there is no receiver: set notifications.urls or notifications.urlsFile")
    entries = [{"receiver": it.receiver, "sent": not it.problem, "problem": it.problem} for it in results]
    lines = (line for it in results for line in output.paragraph(f"{it.receiver}: {it.problem or 'sent'}"))
    output.show_result(ctx.obj.json, entries, lines)
    if any(result.problem for result in results):
        raise Failure


async def _ask_controller(options: Options) -> tuple[Delivery, ...]:
    """Has the controller send, since it alone has the Secret, and its network is the one that matters."""
    async with connect(options) as session:
        if inactive := (await session.required_report()).inactive:
            raise Failure(f"{inactive}. With --config FILE, the messages are sent from here")
        order, deadline = NotificationTest(secrets.token_hex(8)), time.monotonic() + _PATIENCE_SECONDS
        await update_state(session.api, lambda state: replace(state, notification_test=order))
        while (test := (await read_state(session.api)).notification_test) == order:
            if time.monotonic() > deadline:
                raise Failure(f"the controller has not answered in {_PATIENCE_SECONDS} s: see its log")
            await asyncio.sleep(0.5)
    if test is None or test.id != order.id or test.results is None:
        raise Failure("another test has taken this one's place: try again")
    return test.results
