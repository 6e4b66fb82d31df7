"""The entry point of `cba`."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from cba_controller.cli import options
from cba_controller.cli.loader import LazyGroup

_SETTINGS = {"help_option_names": ["-h", "--help"]}
app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, context_settings=_SETTINGS)


@app.callback(cls=LazyGroup)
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
