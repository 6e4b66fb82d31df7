"""A rack of simulated machines, joined to a real control plane."""

import asyncio
import contextlib
import os
import secrets
from pathlib import Path
from typing import Any, Self

from cba_controller.kube.tokens import ORDERS_ACCOUNT
from cba_sandbox import agents, node
from cba_sandbox.agent_tokens import AgentTokens
from cba_sandbox.api import Json
from cba_sandbox.control_plane import ControlPlane
from cba_sandbox.errors import SandboxError
from cba_sandbox.kubelet import KubeletCluster
from cba_sandbox.machine import MachineLog, SandboxMachine
from cba_sandbox.mirror import Mirror
from cba_sandbox.network import DEFAULT_WOL_PORT, SEGMENTS, Network
from cba_sandbox.processes import LOOPBACK
from cba_sandbox.spec import MachineSpec
from cba_sandbox.state_directory import machine_directory
from cba_sandbox.tasks import Tasks

# The namespace of the controller and the agents.
NAMESPACE = "cluster-bare-autoscaler"


class Rack:
    """A set of simulated machines, for use in `async with`.

    Its view of Nodes and Pods comes from watches, and may lag a moment.
    """

    def __init__(
        self,
        plane: ControlPlane,
        directory: Path,
        *,
        network_number: int | None = None,
        wol_port: int = DEFAULT_WOL_PORT,
    ) -> None:
        self.plane = plane
        self.directory = directory.resolve()
        self.machines: dict[str, SandboxMachine] = {}
        self.api = plane.api()
        self.tasks = Tasks()
        self.token = secrets.token_hex(16)
        self.token_file = self.directory / "agent-token"
        # The administrator's kubeconfig, in the controller's namespace.
        self.kubeconfig = plane.write_kubeconfig(self.directory / "kubeconfig", plane.token, NAMESPACE)
        # For programs run against this rack. Until an emulator replaces it, AWS is a closed loopback port.
        self.env = {
            "AWS_ENDPOINT_URL": f"http://{LOOPBACK}:1",
            "AWS_ACCESS_KEY_ID": "sandbox",
            "AWS_SECRET_ACCESS_KEY": "sandbox",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
        self._machine_log = MachineLog()
        self.history = self._machine_log.history
        self.lost_pods = self._machine_log.lost_pods
        self._nodes = Mirror(self.api, "Node", "name", lambda _: None)
        self._pods = Mirror(self.api, "Pod", "uid", self._pod_changed)
        heartbeat_s = min(10, plane.node_grace_s / 5)
        self.network = Network(network_number, wol_port)
        self._cluster = KubeletCluster(
            self.api, self._nodes, self._pods, self.tasks, self.network, heartbeat_s
        )
        self._agents_deployed = False

    async def __aenter__(self) -> Self:
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(self.network.close)
            await stack.enter_async_context(self.api)
            stack.push_async_callback(self.tasks.close)
            self.token_file.touch(mode=0o600)
            self.token_file.write_text(self.token)
            await self.api.apply({"kind": "Namespace", "metadata": {"name": NAMESPACE}})
            account = {"name": ORDERS_ACCOUNT, "namespace": NAMESPACE}
            await self.api.apply({"kind": "ServiceAccount", "metadata": account})
            self.tasks.spawn(self._nodes.follow())
            self.tasks.spawn(self._pods.follow())
            for segment in range(SEGMENTS):
                self.tasks.spawn(self.network.listen(segment, self._packet_arrived))
            for agent in agents.APP_LABELS:
                await self.api.apply(agents.daemon_set(agent, NAMESPACE))
            self._agents_deployed = self.plane.controller_manager and self.plane.scheduler
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    def __getitem__(self, name: str) -> SandboxMachine:
        return self.machines[name]

    async def add(self, name: str, **spec: Any) -> SandboxMachine:
        """Adds a machine with those fields of `MachineSpec`, and waits until it and its agents are up."""
        if name in self.machines:
            raise SandboxError(f"the rack already has a machine named {name}")
        directory = machine_directory(self.directory, name)
        machine = SandboxMachine(
            MachineSpec(name, **spec),
            self._cluster,
            self.network,
            self._machine_log,
            directory,
            AgentTokens(self.plane, self.api, self.token_file),
        )
        self.machines[name] = machine
        await machine.install()
        await self.tasks.until(lambda: self._has_settled(machine), f"{name} to join the cluster")
        return machine

    async def add_many(self, *names: str, **spec: Any) -> list[SandboxMachine]:
        return await asyncio.gather(*(self.add(name, **spec) for name in names))

    async def remove(self, name: str) -> None:
        """Takes the machine out and deletes its Node. Workload pods that are alive count as lost."""
        self.machines.pop(name).power_off(hard=True)
        await self.api.delete("Node", name)
        # The controller manager would take a minute to collect them.
        for pod in self.pods(node_name=name, namespace=None):
            metadata = pod["metadata"]
            await self.api.delete("Pod", metadata["name"], metadata["namespace"], gracePeriodSeconds=0)

    async def remove_agents(self) -> None:
        """Deletes the agents' DaemonSets: for a cluster that has none, or to make way for the chart's."""
        self._agents_deployed = False
        for app in agents.APP_LABELS.values():
            await self.api.delete("DaemonSet", app, NAMESPACE)
        await self.tasks.until(
            lambda: not any(self.pods(app, namespace=NAMESPACE) for app in agents.APP_LABELS.values()),
            "the agents to stop",
        )

    def node(self, name: str) -> Json:
        return self._nodes.items[name]

    def pods(
        self, app: str | None = None, *, node_name: str | None = None, namespace: str | None = "default"
    ) -> list[Json]:
        """Returns the pods with that `app` label, node and namespace. None matches any."""
        return [
            pod
            for pod in self._pods.items.values()
            if app in (None, pod["metadata"].get("labels", {}).get("app"))
            and node_name in (None, pod["spec"].get("nodeName"))
            and namespace in (None, pod["metadata"]["namespace"])
        ]

    def running(self, app: str, namespace: str = "default") -> list[str]:
        """The node of each Ready pod of `app` that is not being deleted, sorted."""
        return sorted(
            pod["spec"]["nodeName"]
            for pod in self.pods(app, namespace=namespace)
            if node.is_ready(pod) and "deletionTimestamp" not in pod["metadata"]
        )

    def on(self) -> set[str]:
        return {name for name, machine in self.machines.items() if machine.is_on}

    def off(self) -> set[str]:
        return {name for name, machine in self.machines.items() if machine.is_off}

    def cordoned(self) -> set[str]:
        return {name for name, item in self._nodes.items.items() if item["spec"].get("unschedulable")}

    def in_service(self) -> set[str]:
        """Returns the machines that are on, Ready and not cordoned."""
        return {name for name in self.on() - self.cordoned() if node.is_ready(self._nodes.items.get(name))}

    def did(self, what: str) -> list[str]:
        """Returns the machine of each `PowerEvent` of that kind, such as `off`, in order."""
        return [event.machine for event in self.history if event.what == what]

    def _has_settled(self, machine: SandboxMachine) -> bool:
        item = self._nodes.items.get(machine.name)
        if item is None or not machine.is_on:
            return item is not None
        if any(taint["key"] == "node.kubernetes.io/not-ready" for taint in item["spec"].get("taints", [])):
            return False
        wants_agents = self._agents_deployed and machine.spec.agents != "none"
        apps = agents.APP_LABELS.values() if wants_agents else ()
        return all(machine.name in self.running(app, NAMESPACE) for app in apps)

    def _pod_changed(self, pod: Json) -> None:
        machine = self.machines.get(pod["spec"].get("nodeName", ""))
        if machine and (machine.is_on or machine.is_suspended):
            machine.kubelet.pod_changed(pod)

    def _packet_arrived(self, segment: int, mac: str) -> None:
        for machine in self.machines.values():
            if machine.spec.segment == segment:
                machine.receive_magic_packet(mac)
