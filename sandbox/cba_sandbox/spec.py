"""What a simulated machine is made of, and how it misbehaves."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(slots=True)
class MachineSpec:
    """A machine's size, timings and faults. Times, usage and faults may be changed while it runs."""

    name: str

    # The Node, as it is first registered.
    cpus: int = 8
    memory_gib: int = 32
    gpus: int = 0
    resources: dict[str, str] = field(default_factory=dict)
    managed: bool = True
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)
    taints: list[dict[str, Any]] = field(default_factory=list)
    provider_id: str | None = None
    # Starts switched off as the original leaves a node: cordoned, with this `was-powered-off` value.
    off_since: str | None = None

    # `external` agents are other processes, on 127.0.0.1 at three ports from `external_port`.
    agents: Literal["real", "original", "external", "none"] = "real"
    external_port: int = 9200
    # The default route is on a bridge over a bond of two cards; both have made-up addresses.
    bonded: bool = False
    # A packet reaches the machines of one segment, each of which has its own broadcast address.
    segment: int = 0

    boot_s: float = 0.5
    resume_s: float = 0.1
    gpu_delay_s: float = 0
    # After a boot, how long the Node is Ready before any pod runs. Its agents do not answer meanwhile.
    pod_delay_s: float = 0
    # From a shutdown, suspend or reboot until the power goes. A start that arrives meanwhile is lost.
    shutdown_s: float = 0
    # The kubelet's graceful shutdown: Ready turns False at once, and pods, agents and heartbeats stop after
    # this long, within `shutdown_s`. The pods end as Succeeded. None: they all run until the power goes.
    graceful_shutdown_s: float | None = None
    # How long the Node stays Ready after the power went. None: it goes silent, and turns Unknown in time.
    linger_s: float | None = 0.5

    # The load per core at first; `SandboxMachine.load` changes it.
    load: float = 0.1
    # The shares of capacity that metrics.k8s.io reports. With `cpu_usage` None it has no sample.
    cpu_usage: float | None = 0.05
    memory_usage: float = 0.1

    # What it draws. Each workload pod adds `pod_watts`.
    idle_watts: float = 150
    pod_watts: float = 10
    suspended_watts: float = 8
    off_watts: float = 3

    ignores_packets: bool = False
    ignores_shutdown: bool = False
    card_cannot_wake: bool = False
    # It lists the flag for magic packets, and refuses to set it.
    card_refuses_arming: bool = False
    # With `bonded`: the cards wake for the bond's address alone, and not for their own.
    wakes_on_bond_mac: bool = False
    wake_flag_resets: bool = False
    # Its kernel has no state `mem`. This is read when the machine is added.
    cannot_suspend: bool = False
    resumes_without_network: bool = False
    resumes_without_gpus: bool = False
    host_command_missing: bool = False
