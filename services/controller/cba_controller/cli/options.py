"""What all commands have in common: the global options, and how an error ends the program."""

from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperCommand

from cba_controller.cli.failure import Failure
from cba_controller.cli.render import output
from cba_controller.config.errors import ConfigError
from cba_controller.model import ClusterError
from cba_shared import version

_PANEL = "Common options"


class Format(StrEnum):
    """The values of `--output`."""

    TEXT = "text"
    JSON = "json"
    CSV = "csv"


@dataclass(slots=True)
class Options:
    """The values of the global options. A command finds them in `ctx.obj`."""

    kubeconfig: Path | None = None
    context: str | None = None
    namespace: str | None = None
    output: Format | None = None

    @property
    def json(self) -> bool:
        return self.output == Format.JSON


def _store(ctx: typer.Context, param: typer.CallbackParam, value: object) -> None:
    """Keeps a global option's value. One given after the command's name comes last, and so wins."""
    options = ctx.ensure_object(Options)
    if value is not None:
        setattr(options, str(param.name), value)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"cba {version()}")
        raise typer.Exit


VERSION = typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
_global = partial(typer.Option, callback=_store, expose_value=False, rich_help_panel=_PANEL)
KUBECONFIG = _global(metavar="FILE", help="By default KUBECONFIG, else ~/.kube/config.")
CONTEXT = _global(metavar="NAME", help="A context of the kubeconfig.")
NAMESPACE = _global("--namespace", "-n", metavar="NAME", help="The controller's. Found if left out.")
OUTPUT = _global("--output", "-o", case_sensitive=False, help="By default text; csv is for `report`.")


class Command(TyperCommand):
    """A command that also takes the global options, may be `async`, and prints errors with no traceback."""

    def get_params(self, ctx: Any) -> list[Any]:
        inherited = [param for param in ctx.find_root().command.params if param.rich_help_panel == _PANEL]
        return [*super().get_params(ctx), *inherited]

    def invoke(self, ctx: Any) -> None:
        if ctx.ensure_object(Options).output == Format.CSV and self.name != "report":
            raise typer.BadParameter("only `cba report` prints CSV: use text or json", param_hint="--output")
        try:
            if coroutine := super().invoke(ctx):
                import asyncio

                ctx.invoke(asyncio.run, coroutine)
        except (Failure, ClusterError, ConfigError) as error:
            for problem in error.problems if isinstance(error, ConfigError) else error.args:
                output.error(problem)
            raise typer.Exit(1) from None
