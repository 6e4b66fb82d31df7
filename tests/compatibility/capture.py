"""Takes the samples of a release. Run it as `python -m tests.compatibility.capture COMMIT`."""

import asyncio
import subprocess
import sys
import tempfile
from pathlib import Path

from cba_sandbox.control_plane import ControlPlane
from cba_sandbox.controller import merged
from cba_sandbox.processes import environment
from cba_sandbox.rack import Rack
from tests.compatibility import scenario, stored_objects
from tests.compatibility.release import SAMPLES, Release, ReleaseMissing
from tests.support.sandbox_controller import FAST_CONFIG, ControllerUnderTest
from tests.support.sandbox_fixtures import NODE_GRACE_S


def capture_states(release, samples):
    env = environment({"PYTHONPATH": f"{release.python_path}:{release.directory}"})
    script = Path(__file__).with_name("written_states.py")
    (samples / "states.jsonl").write_bytes(subprocess.check_output([sys.executable, "-P", script], env=env))


async def capture_stored_objects(release, plane, directory, samples):
    async with Rack(plane, directory) as rack:
        config, program = merged(FAST_CONFIG, scenario.CONFIG), release.command("cba-controller")
        # With no pod name, the status would carry this computer's host name.
        env = {"CBA_POD_NAME": "controller"}
        with ControllerUnderTest(rack, plane.token, config, program=program, env=env) as controller:

            async def start():
                await controller.start()
                return controller

            async def cba(*args):
                env = environment(rack.env, KUBECONFIG=str(rack.kubeconfig))
                await asyncio.to_thread(subprocess.run, [release.command("cba"), *args], env=env, check=True)

            await scenario.add_machines(rack)
            await scenario.reach_mid_drain(rack, start, cba)
            await controller.kill()
            await stored_objects.save(rack, samples)


def main():
    (commit,) = sys.argv[1:]
    (samples := SAMPLES / commit).mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as unpacked, tempfile.TemporaryDirectory(prefix="cba-") as directory:
        try:
            release = Release(Path(unpacked), commit)
        except ReleaseMissing as error:
            sys.exit(str(error))
        capture_states(release, samples)
        with ControlPlane(Path(directory) / "control-plane", node_grace_s=NODE_GRACE_S) as plane:
            asyncio.run(capture_stored_objects(release, plane, Path(directory), samples))


if __name__ == "__main__":
    main()
