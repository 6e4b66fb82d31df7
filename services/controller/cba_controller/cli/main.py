"""Puts the `cba` command together from the modules in `commands`.

Help and completion load all of them, so they import asyncio, aiohttp and pydantic only inside functions.
"""

import signal
import sys
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from cba_controller.cli import options
from cba_controller.cli.commands import config

_SET_UP = "Set up and recover"
_COMMANDS_BY_PANEL = {
    "See why": ("status", "why", "events", "plan", "check", "report", "simulate"),
    "Take the wheel": ("on", "off", "auto", "drain", "replace", "limit"),
    _SET_UP: ("host_setup", "notify", "inventory", "rescue", "release", "completion"),
}
"""Each name is a module in `commands`, and the function in it that declares the command."""

_SETTINGS = {"help_option_names": ["-h", "--help"]}
app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, context_settings=_SETTINGS)
for panel, names in _COMMANDS_BY_PANEL.items():
    for name in names:
        module = import_module(f"cba_controller.cli.commands.{name}")
        app.command(cls=options.Command, rich_help_panel=panel)(getattr(module, name))
app.add_typer(config.app, name="config", rich_help_panel=_SET_UP)


@app.callback()
def cba(
    kubeconfig: Annotated[Path | None, options.KUBECONFIG] = None,
    context: Annotated[str | None, options.CONTEXT] = None,
    namespace: Annotated[str | None, options.NAMESPACE] = None,
    output: Annotated[options.Format | None, options.OUTPUT] = None,
    version: Annotated[bool, options.VERSION] = False,
) -> None:
    """See why Cluster Bare Autoscaler keeps each machine on or off, and give it orders."""


def main() -> None:
    """Runs `cba`, or `kubectl cba`. SIGTERM stops it as Ctrl-C does."""
    # asyncio turns SIGINT into a clean cancellation, but only while Python's own handler is in place.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    app(prog_name="kubectl cba" if Path(sys.argv[0]).stem == "kubectl-cba" else None)
