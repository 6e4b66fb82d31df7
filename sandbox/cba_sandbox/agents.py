"""The three agents of one machine. Each listens on its pod's address while that pod is alive."""

import asyncio
import contextlib
import ipaddress
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from cba_metrics_agent import app as metrics_agent
from cba_poweroff_agent import app as poweroff_agent
from cba_sandbox import original_agents, workloads
from cba_sandbox.agent_tokens import AgentTokens
from cba_sandbox.api import Json
from cba_sandbox.host_files import HostFiles
from cba_sandbox.network import Network
from cba_sandbox.node import AGENTS_LABEL
from cba_sandbox.processes import LOOPBACK
from cba_sandbox.proxy import forward
from cba_sandbox.spec import MachineSpec
from cba_shared.models import ActionResult
from cba_wol_agent import app as wol_agent

# In the order of their ports, with the `app` label under which the controller looks for each by default.
APP_LABELS = {
    "metrics": "cluster-bare-autoscaler-sysmetrics",
    "poweroff": "cluster-bare-autoscaler-poweroff-manager",
    "wol": "cluster-bare-autoscaler-wol-agent",
}


def port_of(agent: str, network: Network) -> int:
    return network.first_agent_port + list(APP_LABELS).index(agent)


def daemon_set(agent: str, namespace: str) -> Json:
    """Returns the DaemonSet that puts this agent on every machine that has agents."""
    has_agents = {"nodeSelectorTerms": [{"matchExpressions": [{"key": AGENTS_LABEL, "operator": "Exists"}]}]}
    return workloads.daemon_set(
        APP_LABELS[agent],
        namespace=namespace,
        containers=[{"name": "agent", "image": "simulated", "command": [f"cba-{agent}-agent"]}],
        hostNetwork=True,
        tolerations=[{"operator": "Exists"}],
        affinity={"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": has_agents}},
    )


def _agent_in(pod: Json) -> str | None:
    """Returns the agent that a pod runs, if any. It goes by the command, so the chart's pods count too."""
    container = pod["spec"]["containers"][0]
    words = container.get("command", []) + container.get("args", [])
    return next((agent for agent in APP_LABELS if f"cba-{agent}-agent" in words), None)


@dataclass(frozen=True, slots=True)
class Host:
    """What the agents see of their machine."""

    spec: MachineSpec
    address: str
    network: Network
    files: HostFiles
    socket_path: Path
    tokens: AgentTokens
    power_off: Callable[[], None]
    thawed: asyncio.Event
    """Clear while the machine is suspended."""


class Agents:
    """Runs each agent's HTTP server while a pod of that agent is alive on the machine."""

    def __init__(self, host: Host) -> None:
        self.requests: list[str] = []
        self._host = host
        self._addresses: dict[str, list[str]] = {agent: [] for agent in APP_LABELS}
        """Those of each agent's live pods, oldest first."""
        self._token_settings: dict[str, Json] = {}
        self._stopped: set[str] = set()
        self._servers: dict[str, tuple[str, web.AppRunner]] = {}
        self._lock = asyncio.Lock()

    def url(self, agent: str) -> str:
        address = next(iter(self._addresses[agent]), self._host.address)
        return f"http://{address}:{port_of(agent, self._host.network)}"

    async def stop(self, agent: str) -> None:
        """Makes the agent's port refuse connections, while its pod still looks healthy."""
        self._stopped.add(agent)
        await self._reconcile(agent)

    async def start(self, agent: str) -> None:
        self._stopped.discard(agent)
        await self._reconcile(agent)

    @contextlib.asynccontextmanager
    async def containers(self, pod: Json, address: str) -> AsyncIterator[None]:
        """Stands in for a pod's containers: serves its agent, if it has one, until the block ends."""
        agent = _agent_in(pod)
        if agent is None or self._host.spec.agents == "none":
            yield
            return
        if agent != "metrics":
            self._token_settings[agent] = await self._host.tokens.settings_for(pod)
        self._addresses[agent].append(address)
        try:
            await self._reconcile(agent)
            yield
        finally:
            self._addresses[agent].remove(address)
            await self._reconcile(agent)

    async def _reconcile(self, agent: str) -> None:
        port = port_of(agent, self._host.network)
        async with self._lock:
            wanted = None if agent in self._stopped else next(iter(self._addresses[agent]), None)
            if agent in self._servers and self._servers[agent][0] != wanted:
                await self._servers.pop(agent)[1].cleanup()
            if wanted and agent not in self._servers:
                makers = {"real": self._real, "original": self._original, "external": self._external}
                app = makers[self._host.spec.agents](agent)
                app.middlewares.insert(0, self._record)
                app.middlewares.append(self._keep_packets_on_segment)
                server = web.AppRunner(app, access_log=None, shutdown_timeout=2)
                await server.setup()
                self._servers[agent] = wanted, server
                await web.TCPSite(server, wanted, port).start()

    def _real(self, agent: str) -> web.Application:
        host = self._host
        if agent == "metrics":
            return metrics_agent.create_app(
                metrics_agent.Settings(node_name=host.spec.name, proc_root=host.files.proc)
            )
        if agent == "poweroff":
            return poweroff_agent.create_app(
                poweroff_agent.Settings(
                    **self._token_settings[agent],
                    node_name=host.spec.name,
                    proc_root=host.files.proc,
                    sys_root=host.files.sys,
                    socket_path=host.socket_path,
                )
            )
        return wol_agent.create_app(
            wol_agent.Settings(
                **self._token_settings[agent],
                node_name=host.spec.name,
                proc_root=host.files.proc,
                sys_root=host.files.sys,
                wol_port=host.network.wol_port,
            )
        )

    def _original(self, agent: str) -> web.Application:
        if agent == "metrics":
            return original_agents.metrics_app(self._host.files, self._host.spec.cpus)
        if agent == "poweroff":
            return original_agents.poweroff_app(self._host.files, self._host.power_off)
        return original_agents.wol_app(self._host.network.wol_port)

    def _external(self, agent: str) -> web.Application:
        port = self._host.spec.external_port + list(APP_LABELS).index(agent)
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", partial(forward, origin=f"http://{LOOPBACK}:{port}"))
        return app

    @web.middleware
    async def _record(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        await self._host.thawed.wait()
        if request.method != "GET":
            self.requests.append(f"{request.method} {request.path_qs}")
        return await handler(request)

    @web.middleware
    async def _keep_packets_on_segment(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Refuses any broadcast address but the segment's own, so that no packet leaves this computer."""
        own = self._host.network.broadcast(self._host.spec.segment)
        for asked in request.query.getall("broadcast", []):
            if asked != own and _is_address(asked):
                detail = f"{asked} is not on this simulated machine's segment: use {own}"
                refusal = ActionResult(outcome="refused", detail=detail)
                return web.json_response(status=400, text=refusal.model_dump_json())
        return await handler(request)


def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text.strip())
    except ValueError:
        return False
    return True
