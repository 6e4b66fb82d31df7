"""The pytest plug-in that gives tests the sandbox. One control plane serves the whole session."""

import asyncio
import contextlib
import subprocess
import tempfile
from pathlib import Path

import pytest

from cba_sandbox.aws import SandboxAws
from cba_sandbox.control_plane import ControlPlane
from cba_sandbox.controller import merged
from cba_sandbox.metrics_server import MetricsServer
from cba_sandbox.moto_server import MotoServer
from cba_sandbox.processes import environment, last_lines, own_command
from cba_sandbox.rack import Rack
from tests.compatibility.release import Release, ReleaseMissing
from tests.support.sandbox_cleanup import wipe
from tests.support.sandbox_controller import FAST_CONFIG, ControllerUnderTest
from tests.support.sandbox_rights import controller_token

# A node with no heartbeat for this long turns Unknown.
NODE_GRACE_S = 8


@pytest.fixture(scope="session")
def control_plane(tmp_path_factory):
    """etcd, the API server, the scheduler and the controller manager."""
    with ControlPlane(tmp_path_factory.mktemp("control-plane"), node_grace_s=NODE_GRACE_S) as plane:
        yield plane


@pytest.fixture
async def api(control_plane):
    """The administrator's client. What the test leaves in the cluster is deleted after it."""
    async with control_plane.api() as client:
        yield client
        if "kube-apiserver" not in control_plane.processes:
            await asyncio.to_thread(control_plane.start_api_server)
        await wipe(client)


@pytest.fixture
async def rack(control_plane, api):
    """An empty rack. The test fails if a workload pod was alive when its machine lost power."""
    # Not tmp_path, which is too long for the path of a Unix socket.
    with tempfile.TemporaryDirectory(prefix="cba-") as directory:
        async with Rack(control_plane, Path(directory)) as rack:
            yield rack
            print("Power:", ", ".join(f"{event.machine} {event.what}" for event in rack.history))
    assert rack.lost_pods == [], "these pods were alive when their machine lost power"


@pytest.fixture
async def metrics_server(rack):
    async with MetricsServer(rack) as server:
        yield server


@pytest.fixture(scope="session")
def last_release(tmp_path_factory):
    try:
        return Release(tmp_path_factory.mktemp("release"))
    except ReleaseMissing as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def moto_server(tmp_path_factory):
    with MotoServer(tmp_path_factory.mktemp("moto")) as server:
        yield server


@pytest.fixture
async def aws(moto_server, rack):
    async with SandboxAws(rack, moto_server) as emulator:
        yield emulator


@pytest.fixture
async def start_controller(rack):
    """Starts the real controller, any number of times. The test fails if one ends unasked."""
    started = []

    async def start(config=None, *, env=None, node=None, token=None, wait=True, **options):
        controller = ControllerUnderTest(
            rack,
            token or await controller_token(rack.api),
            FAST_CONFIG,
            name=f"controller-{len(started)}",
            env=({"CBA_NODE_NAME": node} if node else {}) | (env or {}),
            **options,
        )
        controller.config = merged(controller.config, config or {})
        started.append(stack.enter_context(controller))
        await controller.start(wait=wait)
        return controller

    with contextlib.ExitStack() as stack:
        yield start
        for controller in started:
            print(f"--- {controller.log_file.stem}\n{last_lines(controller.log_file, 80)}")
        for controller in started:
            controller.check()


@pytest.fixture
def run(rack):
    """Runs one of our commands as the administrator, without stopping the rack as `subprocess.run` would."""

    async def run_command(command, *args, env=None, timeout=90):
        return await asyncio.to_thread(
            subprocess.run,
            [own_command(str(command)), *map(str, args)],
            env=environment(rack.env | {"KUBECONFIG": str(rack.kubeconfig)} | (env or {})),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout,
        )

    return run_command
