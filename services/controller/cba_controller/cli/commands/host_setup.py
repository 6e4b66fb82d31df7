"""`cba host-setup`: prints the script that prepares a host for the power-off agent."""

from typing import Annotated

import typer

from cba_controller.cli.render import output
from cba_shared.host_setup import script


def host_setup(
    ctx: typer.Context, undo: Annotated[bool, typer.Option("--undo", help="Remove it instead.")] = False
) -> None:
    """Print the script that installs a host's power socket: cba host-setup | ssh NODE sudo sh"""
    if ctx.obj.json:
        output.show_json({"script": script(undo=undo)})
    else:
        print(script(undo=undo), end="")
