"""The options that every command takes."""

from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from pathlib import Path

import typer

from cba_shared import version

PANEL = "Common options"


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
_global = partial(typer.Option, callback=_store, expose_value=False, rich_help_panel=PANEL)
KUBECONFIG = _global(metavar="FILE", help="By default KUBECONFIG, else ~/.kube/config.")
CONTEXT = _global(metavar="NAME", help="A context of the kubeconfig.")
NAMESPACE = _global("--namespace", "-n", metavar="NAME", help="The controller's. Found if left out.")
OUTPUT = _global("--output", "-o", case_sensitive=False, help="By default text; csv is for `report`.")
