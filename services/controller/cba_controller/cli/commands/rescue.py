"""`cba rescue`: sends magic packets from a saved inventory, with no controller and no API server."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from cba_controller.cli import inventory_file
from cba_controller.cli.arguments import OptionalNodes, file_option
from cba_controller.cli.inventory_file import INVENTORY_FILE, Inventory, InventoryEntry
from cba_controller.cli.render import output
from cba_controller.cli.render.output import Row, name_list
from cba_controller.orders.failure import Failure
from cba_shared.wol import normalize_address, send_magic_packet

_BROADCAST = typer.Option(metavar="ADDRESS", help="Send here, in place of the saved addresses.")
_PORT = typer.Option(min=1, max=65535, envvar="CBA_WOL_PORT", help="The packets' UDP port.")
_PAUSE_SECONDS = 1
_NO_REPLY = "Packets get no reply and stay on this network segment. A server may take minutes to boot."


def rescue(
    ctx: typer.Context,
    nodes: OptionalNodes = None,
    file: Annotated[Path, file_option("What `cba inventory` saved.", "--inventory", "-f")] = INVENTORY_FILE,
    broadcast: Annotated[str | None, _BROADCAST] = None,
    port: Annotated[int | None, _PORT] = None,
    repeat: Annotated[int, typer.Option(min=1, help="How many times to send, a second apart.")] = 3,
) -> None:
    """Wake machines by magic packet, with no controller and no API server."""
    names = nodes or []
    if names and (names[0].endswith(".json") or Path(names[0]).is_file()):
        file, names = Path(names[0]), names[1:]
    inventory = inventory_file.read(file)
    machines, port = _select(inventory, names, file), port or inventory.port
    if not 0 < port < 65536:
        raise Failure(f"{file} names port {port}, which is not from 1 to 65535: give --port")
    if broadcast:
        try:
            machines = [msgspec.structs.replace(m, broadcast=normalize_address(broadcast)) for m in machines]
        except ValueError as error:
            raise Failure(f"--broadcast: {error}") from None

    problems = {machine: _send(machine, port) for machine in machines}
    any_sent = not all(problems.values())
    for _ in range(repeat - 1 if any_sent else 0):
        time.sleep(_PAUSE_SECONDS)
        for machine in machines:
            _send(machine, port)
    results = [{**msgspec.to_builtins(m), "sent": not why, "problem": why} for m, why in problems.items()]
    lines = output.table(["NODE", "MAC", "BROADCAST", "PACKET"], [_row(*each) for each in problems.items()])
    lines += output.paragraph(_NO_REPLY) if any_sent else []
    output.show_result(ctx.obj.json, {"port": port, "machines": results}, lines)
    if any(problems.values()):
        raise Failure


def _select(inventory: Inventory, names: Sequence[str], path: Path) -> list[InventoryEntry]:
    """Returns the named machines, or all of them."""
    known = {machine.name: machine for machine in inventory.machines}
    if not known:
        raise Failure(f"{path} lists no machines: save it again once `cba check` passes")
    if unknown := [name for name in names if name not in known]:
        raise Failure(f"{path} does not list {name_list(unknown)}: it has {name_list(list(known))}")
    return [known[name] for name in dict.fromkeys(names or known)]


def _send(machine: InventoryEntry, port: int) -> str:
    """Sends a packet to each of the machine's MACs. Returns why none went out, or an empty string."""
    if not machine.macs:
        way = "power button" if machine.driver in ("wol", "disabled") else f"{machine.driver} interface"
        return f"no MAC is known: use its {way}"
    if not machine.broadcast:
        return "no broadcast address is known: give --broadcast"
    macs, errors = machine.macs + machine.fallback_macs, []
    for mac in macs:
        try:
            send_magic_packet(mac, machine.broadcast, port)
        except (ValueError, OSError) as error:
            errors.append(str(error))
    return errors[0] if len(errors) == len(macs) else ""


def _row(machine: InventoryEntry, problem: str) -> Row:
    doubt = "" if machine.driver == "wol" else f"it may not answer: its way on is {machine.driver}"
    cells = [machine.name, ",".join(machine.macs + machine.fallback_macs) or "-", machine.broadcast or "-"]
    return Row([*cells, "not sent" if problem else "sent"], problem or doubt, problem and "red")
