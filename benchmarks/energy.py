"""Compares `cba report` with what the sandbox's machines drew less than if they had been left on."""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from cba_sandbox.control_plane import ControlPlane
from cba_sandbox.controller import Controller
from cba_sandbox.meters import metered_profile
from cba_sandbox.processes import environment, own_command
from cba_sandbox.rack import Rack
from cba_sandbox.rights import least_rights_token

TOLERANCE = 0.02
JOULES_PER_KWH = 3.6e6
MACHINES = {
    "small": {"idle_watts": 45, "off_watts": 2},
    "large": {"idle_watts": 310, "off_watts": 14},
    "suspends": {"idle_watts": 120, "suspended_watts": 11, "labels": {"sleep": "suspend"}},
}
# The settling time is long enough for these machines, whose power goes at once.
CONFIG = {
    "minNodes": 0,
    "verifyWake": False,
    "bootstrapCooldownSeconds": 0,
    "unneededFor": "10s",
    "pollInterval": "1s",
    "maxConcurrentPowerOffs": len(MACHINES),
    "shutdownSettleTime": "1s",
    "energy": {"meterInterval": "1s"},
}


async def measure(plane: ControlPlane, directory: Path, seconds: float) -> dict[str, tuple[float, float]]:
    """Lets machines sleep, and crashes the controller halfway. Returns each one's reported and true kWh."""
    async with Rack(plane, directory) as rack:

        async def cba(*arguments: str) -> str:
            env = environment({"KUBECONFIG": str(rack.kubeconfig)})
            command = [own_command("cba"), *arguments]
            return await asyncio.to_thread(subprocess.check_output, command, env=env, text=True)

        await rack.add("relay", managed=False)
        machines = [await rack.add(name, **spec) for name, spec in MACHINES.items()]
        metered = await metered_profile(rack)
        suspending = metered | {
            "name": "suspends",
            "nodeSelector": {"sleep": "suspend"},
            "sleepMode": "suspend",
        }
        config = CONFIG | {"powerProfiles": [suspending, metered]}
        with Controller(rack, await least_rights_token(rack.api), config) as controller:
            await controller.start()
            await rack.tasks.until(lambda: not any(each.is_on for each in machines), "the machines to sleep")
            await asyncio.sleep(seconds / 2)
            await controller.kill()
            await controller.start()
            await asyncio.sleep(seconds / 2)
            await cba("on", *MACHINES)
            await controller.stop()
        reported = {
            row["node"]: row["kwhSaved"] for row in json.loads(await cba("report", "-o", "json"))["nodes"]
        }
        return {each.name: (reported[each.name], each.joules_saved / JOULES_PER_KWH) for each in machines}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300, help="how long they sleep (default 300)")
    seconds = parser.parse_args().seconds
    with tempfile.TemporaryDirectory(prefix="cba-") as directory, ControlPlane(Path(directory)) as plane:
        rows = asyncio.run(measure(plane, Path(directory), seconds))
    rows["total"] = reported, true = tuple(map(sum, zip(*rows.values(), strict=True)))
    for name, (ours, theirs) in rows.items():
        print(
            f"{name:10}reported {1000 * ours:7.3f} Wh, true {1000 * theirs:7.3f} Wh: {ours / theirs - 1:+.2%}"
        )
    if abs(reported / true - 1) > TOLERANCE:
        sys.exit(f"Missed: the target is {TOLERANCE:.0%}")


if __name__ == "__main__":
    main()
