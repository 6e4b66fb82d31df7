"""A control plane full of nodes and pods, with agents and a metrics API, ready for a controller."""

import asyncio
import contextlib
import json
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import TypeVar

import aiohttp

from benchmarks import scale_agents
from benchmarks.scale_cluster import Population, ScaleSettings, node_name
from cba_controller.kube.tokens import ORDERS_ACCOUNT
from cba_sandbox.api import Json, SandboxApi, SandboxApiError, path_of
from cba_sandbox.control_plane import ControlPlane
from cba_sandbox.errors import SandboxError
from cba_sandbox.metrics_server import MetricsServer
from cba_sandbox.processes import ProcessGroup, environment, free_ports
from cba_sandbox.rack import NAMESPACE
from cba_sandbox.rights import least_rights_token
from cba_sandbox.spec import MachineSpec
from cba_sandbox.tasks import Tasks

PATIENCE_S = 900
_T = TypeVar("_T")


async def poll(
    condition: Callable[[], Awaitable[_T | None]], timeout_s: float, every: float = 0.1
) -> _T | None:
    """Returns the first true result of `condition`, or None once the time is up."""
    deadline = time.monotonic() + timeout_s
    while not (result := await condition()):
        if time.monotonic() > deadline:
            return None
        await asyncio.sleep(every)
    return result


async def _wait_for(what: str, condition: Callable[[], Awaitable[object]], every: float = 0.1) -> None:
    if not await poll(condition, PATIENCE_S, every):
        raise SandboxError(f"waited {PATIENCE_S} s for {what}")


class AuditedPlane(ControlPlane):
    """Its API server logs each call from a service account, which only the controller uses."""

    def calls(self) -> list[Json]:
        """Returns the controller's calls so far, Leases and watches aside."""
        lines = (self.directory / "audit.log").read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines]

    def _run(self, program: str, *arguments: str) -> None:
        if program == "kube-apiserver":
            rules = [
                {"level": "None", "verbs": ["watch"]},
                {"level": "None", "resources": [{"group": "coordination.k8s.io"}]},
                {"level": "Metadata", "userGroups": ["system:serviceaccounts"]},
            ]
            policy = {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"]}
            (self.directory / "audit.json").write_text(json.dumps(policy | {"rules": rules}))
            arguments += ("--audit-policy-file=audit.json", "--audit-log-path=audit.log")
        super()._run(program, *arguments)


@dataclass(frozen=True)
class ScaleCluster:
    """All that a controller needs around it, and that the benchmark measures it with."""

    scenario: ScaleSettings
    plane: AuditedPlane
    api: SandboxApi
    population: Population
    processes: ProcessGroup
    kubeconfig: Path
    agent_port: int
    agent_log: Path


@contextlib.asynccontextmanager
async def staged(directory: Path, scenario: ScaleSettings) -> AsyncIterator[ScaleCluster]:
    """Starts and fills a control plane, and keeps its nodes heartbeating until the block ends."""
    nodes = scenario.nodes
    async with contextlib.AsyncExitStack() as stack:
        plane = stack.enter_context(AuditedPlane(directory, scheduler=False, controller_manager=False))
        api = await stack.enter_async_context(plane.api())
        population = Population(
            await stack.enter_async_context(aiohttp.ClientSession(plane.etcd_url)), scenario
        )
        await population.learn_patterns(api)
        await api.apply(
            {"kind": "ServiceAccount", "metadata": {"name": ORDERS_ACCOUNT, "namespace": NAMESPACE}}
        )
        kubeconfig = plane.write_kubeconfig(
            directory / "controller", await least_rights_token(api), NAMESPACE
        )

        # It loads a full etcd far faster than it follows one that is filling.
        plane.stop_api_server()
        await population.fill()
        await asyncio.to_thread(plane.start_api_server)
        await _wait_for("the API server to load the pods", lambda: _has_loaded(api), every=1)

        heartbeats = Tasks()
        stack.push_async_callback(heartbeats.close)
        heartbeats.spawn(population.renew_leases())
        heartbeats.spawn(population.report_statuses(api))

        processes = stack.enter_context(contextlib.closing(ProcessGroup()))
        [port], log = free_ports(1), directory / "agents.log"
        agents = processes.start(
            [sys.executable, scale_agents.__file__, str(nodes), str(port)], log, environment({})
        )
        await _wait_for("the agents", lambda: asyncio.to_thread(log.read_text))
        if not log.read_text().startswith("listening"):
            agents.wait()
            raise SandboxError(f"the agents did not start:\n{log.read_text()}")

        spec = MachineSpec("", cpus=32, memory_gib=128, cpu_usage=0.2, memory_usage=0.2)
        machines = {n: SimpleNamespace(name=node_name(n), is_on=True, spec=spec) for n in range(nodes)}
        await stack.enter_async_context(
            MetricsServer(SimpleNamespace(plane=plane, api=api, machines=machines))
        )
        yield ScaleCluster(scenario, plane, api, population, processes, kubeconfig, port, log)


async def _has_loaded(api: SandboxApi) -> bool:
    """Such a list is refused until the server's own cache of pods is full."""
    with contextlib.suppress(SandboxApiError, aiohttp.ContentTypeError, TimeoutError):
        await api.request("GET", path_of("Pod"), resourceVersion="0", fieldSelector="spec.nodeName=none")
        return True
    return False
