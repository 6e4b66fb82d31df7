"""A simulated machine: its power, and what runs while it has some."""

import asyncio
import shutil
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from cba_sandbox import node, pods
from cba_sandbox.agent_tokens import AgentTokens
from cba_sandbox.agents import Agents, Host
from cba_sandbox.host_files import HostFiles, read_load, write_load
from cba_sandbox.kubelet import Kubelet, KubeletCluster
from cba_sandbox.network import Network
from cba_sandbox.power_socket import PowerSocket
from cba_sandbox.spec import MachineSpec


class MachinePower(StrEnum):
    """The true power state of a simulated machine."""

    ON = "on"
    OFF = "off"
    BOOTING = "booting"
    SUSPENDED = "suspended"
    CUT_OFF = "cut off"
    """It has resumed without its network."""


@dataclass(frozen=True, slots=True)
class PowerEvent:
    """One change to a machine's power."""

    at: float  # time.monotonic()
    machine: str
    what: str  # off, reboot, power-on, boot, suspend, resume, stopping, lost-start or ignored-shutdown


@dataclass(slots=True)
class MachineLog:
    """What happened to the machines of a rack."""

    history: list[PowerEvent] = field(default_factory=list)
    lost_pods: list[str] = field(default_factory=list)


class SandboxMachine:
    """A machine with a kubelet, agents and a power socket.

    Its power methods may be called from any thread, as a BMC emulator does.
    """

    def __init__(
        self,
        spec: MachineSpec,
        cluster: KubeletCluster,
        network: Network,
        log: MachineLog,
        directory: Path,
        tokens: AgentTokens,
    ) -> None:
        self.spec = spec
        self.name = spec.name
        self.address = network.next_address(spec.segment)
        self.broadcast = network.broadcast(spec.segment)
        self._power, self._power_since, self._joules_saved = MachinePower.OFF, time.monotonic(), 0.0
        self.is_stopping = False
        shutil.rmtree(directory, ignore_errors=True)
        self.files = HostFiles(directory, spec, self.address, network.subnet(spec.segment))
        self.macs = list(self.files.cards.values())
        self.mac = self.macs[0]
        self.socket = PowerSocket(spec, self.files, self._systemctl)
        self._thawed = asyncio.Event()
        self._started = asyncio.Event()
        self.agents = Agents(
            Host(
                spec,
                self.address,
                network,
                self.files,
                self.socket.path,
                tokens,
                self.power_off,
                self._thawed,
            )
        )
        self._cluster = cluster
        self._log = log
        self._loop = asyncio.get_running_loop()
        self._thread = threading.current_thread()
        self.kubelet = Kubelet(cluster, spec, self.address, self.agents.containers, self._thawed)
        # Tasks to cancel when the power next changes: the socket, a boot, a shutdown, or a late NotReady.
        self._until_power_changes: list[asyncio.Task[object]] = []
        self._closing: set[asyncio.Task[object]] = set()

    def __repr__(self) -> str:
        return f"<{self.name}: {self.power}>"

    @property
    def power(self) -> MachinePower:
        return self._power

    @power.setter
    def power(self, power: MachinePower) -> None:
        self._joules_saved, self._power_since, self._power = self.joules_saved, time.monotonic(), power

    @property
    def watts(self) -> float:
        """What its meter shows."""
        spec = self.spec
        asleep = {MachinePower.OFF: spec.off_watts, MachinePower.SUSPENDED: spec.suspended_watts}
        return asleep.get(self.power, spec.idle_watts + spec.pod_watts * len(self.workloads))

    @property
    def joules_saved(self) -> float:
        """How much less it has drawn than if it had been left on."""
        return self._joules_saved + max(self.spec.idle_watts - self.watts, 0) * (
            time.monotonic() - self._power_since
        )

    @property
    def is_on(self) -> bool:
        return self.power is MachinePower.ON

    @property
    def is_off(self) -> bool:
        return self.power is MachinePower.OFF

    @property
    def is_suspended(self) -> bool:
        return self.power is MachinePower.SUSPENDED

    @property
    def load(self) -> float:
        """The load average per core."""
        return read_load(self.files.directory)

    @load.setter
    def load(self, per_core: float) -> None:
        write_load(self.files.directory, per_core)

    @property
    def workloads(self) -> list[str]:
        """The names of the pods alive here, other than DaemonSet and mirror pods."""
        return sorted(pod["metadata"]["name"] for pod in self.kubelet.alive.values() if pods.is_workload(pod))

    def power_on(self) -> None:
        self._on_loop(self._power_on)

    def power_off(self, *, hard: bool = False) -> None:
        """Shuts it down, and counts live workload pods as lost. `hard` cuts the power at once."""
        self._on_loop(lambda: self._shut_down("off", hard=hard))

    def reboot(self) -> None:
        self._on_loop(lambda: self._shut_down("reboot", hard=False))

    def suspend(self) -> None:
        """Suspends it to RAM, and counts live workload pods as lost."""
        self._on_loop(self._begin_suspend)

    def press_power_button(self) -> None:
        self._on_loop(self.power_on if self.is_off or self.is_suspended else self.power_off)

    def pull_plug(self) -> None:
        """Crashes the machine: it goes silent, and its pods do not count as lost."""
        self._on_loop(lambda: self._lose_power("off"))

    def receive_magic_packet(self, mac: str) -> None:
        spec, armed = self.spec, self.files.armed_macs()
        if armed and spec.wakes_on_bond_mac:
            armed = [self.files.bond_mac]
        if mac in armed and not (spec.ignores_packets or spec.card_cannot_wake or spec.card_refuses_arming):
            self._power_on()

    async def install(self) -> None:
        """Joins the cluster with no delay, running or switched off as its spec says."""
        if self.spec.off_since is None:
            self._start(devices_after_s=0, pods_after_s=0)
        else:
            await self.kubelet.register(node.new_node(self.spec, self.mac), ready=False)

    def _on_loop(self, action: Callable[[], None]) -> None:
        if threading.current_thread() is self._thread:
            action()
        else:
            self._loop.call_soon_threadsafe(action)

    def _log_event(self, what: str) -> None:
        self._log.history.append(PowerEvent(time.monotonic(), self.name, what))

    def _systemctl(self, verb: str) -> None:
        {"poweroff": self.power_off, "reboot": self.reboot, "suspend": self.suspend}[verb]()

    def _shut_down(self, what: str, *, hard: bool) -> None:
        if self.is_off:
            return
        if self.spec.ignores_shutdown and not hard:
            self._log_event("ignored-shutdown")
            return
        if hard or not self.is_on or not (self.spec.shutdown_s or self.is_stopping):
            self._finish_shutdown(what, hard=hard)
        elif not self.is_stopping:
            self.is_stopping = True
            self._log_event("stopping")
            self.files.mark_stopping("systemd" if self.spec.graceful_shutdown_s is None else "logind")
            self._until_power_changes.append(self._cluster.tasks.spawn(self._shut_down_slowly(what)))
            if self.spec.graceful_shutdown_s is not None:
                stopping = self._stop_kubelet_gracefully(self.spec.graceful_shutdown_s)
                self._until_power_changes.append(self._cluster.tasks.spawn(stopping))

    async def _shut_down_slowly(self, what: str) -> None:
        await asyncio.sleep(self.spec.shutdown_s)
        self._finish_shutdown(what, hard=False)

    async def _stop_kubelet_gracefully(self, seconds: float) -> None:
        await asyncio.gather(self.kubelet.announce_shutdown(), asyncio.sleep(seconds))
        terminated = list(self.kubelet.alive.values())
        self._stop_kubelet()
        self.files.mark_stopping("systemd")
        await self.kubelet.report_terminated(terminated)

    def _stop_kubelet(self) -> None:
        self._log.lost_pods += [f"{pod} on {self.name}" for pod in self.workloads]
        self.kubelet.stop()

    def _finish_shutdown(self, what: str, *, hard: bool) -> None:
        self._stop_kubelet()
        self._lose_power(what)
        if self.spec.linger_s is not None and not hard:
            self._until_power_changes.append(
                self._cluster.tasks.spawn(self._report_not_ready_after(self.spec.linger_s))
            )
        if what == "reboot":
            self._begin_boot()

    def _begin_suspend(self) -> None:
        if self.spec.ignores_shutdown:
            self._log_event("ignored-shutdown")
        elif self.is_on and not self.is_stopping:
            self.is_stopping = True
            self.files.mark_stopping("logind")
            self._until_power_changes.append(self._cluster.tasks.spawn(self._sleep_until_started()))

    async def _sleep_until_started(self) -> None:
        """Its kubelet falls silent, so its Node stays Ready until Kubernetes notices."""
        await asyncio.sleep(self.spec.shutdown_s)
        self._log.lost_pods += [f"{pod} on {self.name}" for pod in self.workloads]
        self._thawed.clear()
        self._started.clear()
        self.power, self.is_stopping = MachinePower.SUSPENDED, False
        self._log_event("suspend")

        await self._started.wait()
        await asyncio.sleep(self.spec.resume_s)
        self._log_event("resume")
        if self.spec.resumes_without_network:
            self.power = MachinePower.CUT_OFF
            return
        if self.spec.wake_flag_resets:
            self.files.set_wake_flags("d")
        self.files.count_resume()
        self.files.clear_stopping()
        self.power = MachinePower.ON
        self._thawed.set()
        if self.spec.resumes_without_gpus:
            await self.kubelet.withdraw_devices()

    def _lose_power(self, what: str) -> None:
        if not self.is_off:
            self.power = MachinePower.OFF
            self.is_stopping = False
            self.files.clear_stopping()
            self._log_event(what)
            self._closing = self.kubelet.stop() | self._cancel_pending()

    def _cancel_pending(self) -> set[asyncio.Task[object]]:
        pending, self._until_power_changes = self._until_power_changes, []
        for task in pending:
            task.cancel()
        return set(pending)

    async def _report_not_ready_after(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        await self.kubelet.report(ready=False)

    def _power_on(self) -> None:
        if self.is_off:
            self._log_event("power-on")
            self._begin_boot()
        elif self.is_suspended:
            self._started.set()
        elif self.is_stopping:
            self._log_event("lost-start")

    def _begin_boot(self) -> None:
        self.power = MachinePower.BOOTING
        self._until_power_changes.append(self._cluster.tasks.spawn(self._boot()))

    async def _boot(self) -> None:
        await asyncio.sleep(self.spec.boot_s)
        if self._closing:
            await asyncio.wait(self._closing)
        if self.spec.wake_flag_resets:
            self.files.set_wake_flags("d")
        self._log_event("boot")
        self._cancel_pending()
        self._start(devices_after_s=self.spec.gpu_delay_s, pods_after_s=self.spec.pod_delay_s)

    def _start(self, *, devices_after_s: float, pods_after_s: float) -> None:
        self.power = MachinePower.ON
        self._thawed.set()
        self.kubelet = Kubelet(self._cluster, self.spec, self.address, self.agents.containers, self._thawed)
        self.files.set_boot_id(self.kubelet.boot_id)
        self._until_power_changes.append(self._cluster.tasks.spawn(self.socket.serve(self._cluster.tasks)))
        self.kubelet.start(
            node.new_node(self.spec, self.mac), devices_after_s=devices_after_s, pods_after_s=pods_after_s
        )
