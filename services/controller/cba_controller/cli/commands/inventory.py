"""`cba inventory`: saves what `cba rescue` will need, while the cluster is up."""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from cba_controller.cli import config_files, inventory_file
from cba_controller.cli.arguments import ControllerConfig
from cba_controller.cli.connection import connect
from cba_controller.cli.inventory_file import INVENTORY_FILE, INVENTORY_VERSION, Inventory, InventoryEntry
from cba_controller.cli.render import output
from cba_controller.lifecycle.scope import has_managed_label
from cba_controller.model.times import format_time
from cba_controller.orders.failure import Failure
from cba_controller.power.nics import read_nics

_FILE_HELP = f"By default {INVENTORY_FILE}, or standard output in a pipe."


async def inventory(
    ctx: typer.Context,
    file: Annotated[Path | None, typer.Argument(metavar="FILE", help=_FILE_HELP)] = None,
    config: ControllerConfig = None,
) -> None:
    """Save each node's MACs and broadcast address, for `cba rescue`."""
    settings, machines = config_files.load(config), []
    async with connect(ctx.obj) as session:
        report, nodes = await session.report(), await session.nodes()
    for name, node in nodes.items():
        nics, published = read_nics(node, settings.node_annotations.mac, None), report.nodes.get(name)
        power = published.wiring if published else None
        # A dry run keeps its MACs only in its status. The Node's own annotations are more recent.
        macs = tuple(dict.fromkeys((*nics.macs, *(power.macs if power else ()))))
        managed = has_managed_label(node, settings) or (published and published.managed)
        if macs or managed or node.marks.off_since is not None:
            broadcast = (power and power.broadcast) or settings.wol_broadcast_addr or nics.segment
            discovered = dict.fromkeys((*nics.fallback_macs, *(power.fallback_macs if power else ())))
            fallback = tuple(mac for mac in discovered if mac not in macs)
            driver = power.on_driver if power else "wol"
            machines.append(InventoryEntry(name, macs, broadcast, driver, fallback))
    _check_addresses(machines)
    saved = Inventory(INVENTORY_VERSION, tuple(machines), format_time(time.time()), settings.wol_port)
    if file is None and sys.stdout.isatty() and not ctx.obj.json:
        file = INVENTORY_FILE
    if file is None or str(file) == "-":
        output.show_json(saved)
        return
    inventory_file.write(file, saved)
    text = f"Saved {output.counted(len(machines), 'machine')} in {file}. Keep a copy outside the cluster."
    output.show_result(ctx.obj.json, saved, text)


def _check_addresses(machines: list[InventoryEntry]) -> None:
    """Warns of machines that `cba rescue` could not wake, and fails if no machine has a MAC."""
    no_mac = [machine.name for machine in machines if not machine.macs]
    no_broadcast = [machine.name for machine in machines if machine.macs and not machine.broadcast]
    if len(no_mac) == len(machines):
        raise Failure("no node has a known MAC, so nothing was saved: `cba check` shows what is missing")
    output.warn_about("no MAC is known, so `cba rescue` cannot wake", no_mac)
    output.warn_about("no broadcast address is known, so `cba rescue` will need --broadcast", no_broadcast)
