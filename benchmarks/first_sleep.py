"""Times a first install in real time: from going live until an idle machine is asleep for good.

The config is the chart's, with no timer shortened. It exits with 1 if the target is missed.
"""

import asyncio
import sys
import tempfile
import time
from pathlib import Path

import yaml

from cba_sandbox.api import Json
from cba_sandbox.control_plane import ControlPlane
from cba_sandbox.controller import Controller, connection_config, merged
from cba_sandbox.metrics_server import MetricsServer
from cba_sandbox.rack import Rack
from cba_sandbox.rights import least_rights_token
from tests.support.chart import render

TARGET_S = 15 * 60
WATCHED_S = 18 * 60


def chart_config(rack: Rack) -> Json:
    """Returns the config of a live install, with the addresses of this rack's agents."""
    return merged(yaml.safe_load(render({"dryRun": False}).config_text), connection_config(rack))


async def first_sleep(plane: ControlPlane) -> float:
    """Prints what the machine does, and returns when it last lost power. Infinite if it ends up on."""
    async with Rack(plane, plane.directory) as rack, MetricsServer(rack):
        await rack.add("worker", managed=False)
        machine = await rack.add("gpu", gpus=1, boot_s=60, shutdown_s=10, linger_s=None)
        with Controller(rack, await least_rights_token(rack.api), chart_config(rack)) as controller:
            began, told, changed_at = time.monotonic(), 0, 0.0
            await controller.start()
            while (now := time.monotonic() - began) < WATCHED_S:
                controller.check()
                for event in rack.history[told:]:
                    print(f"{now / 60:4.1f} min: {event.machine} {event.what}", flush=True)
                    told, changed_at = told + 1, now
                await asyncio.sleep(1)
        return changed_at if machine.is_off and rack.did("power-on") == ["gpu"] else float("inf")


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="cba-") as directory, ControlPlane(Path(directory)) as plane:
        seconds = asyncio.run(first_sleep(plane))
    print(f"Asleep for good after {seconds / 60:.1f} minutes, its test wake included")
    if seconds > TARGET_S:
        sys.exit(f"Missed: the target is {TARGET_S // 60} minutes")


if __name__ == "__main__":
    main()
