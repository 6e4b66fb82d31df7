"""Checks the simulator: one day of a recorded workload, sped up, on the sandbox with the real scheduler.

The same sped-up jobs and timers go through the simulator. Exits with 1 if the two are over 5% apart.
"""

import argparse
import asyncio
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cba_controller.config.schema import Config
from cba_controller.model import CPU, MEMORY
from cba_controller.simulator.files import read_jobs, read_machines
from cba_controller.simulator.floor import machine_hours
from cba_controller.simulator.run import Simulator
from cba_controller.simulator.workload import GPU, Job, MachineDescription
from cba_sandbox import workloads
from cba_sandbox.control_plane import ControlPlane
from cba_sandbox.controller import Controller
from cba_sandbox.pods import is_finished
from cba_sandbox.rack import Rack
from cba_sandbox.rights import least_rights_token

DAY = 86400
BOOT_S = 120
TIMERS = ("cooldown", "boot_cooldown", "unneeded_for", "shutdown_settle_time")
MOST_APART = 0.05
_SAMPLE_S = 0.05


def sped_up_day(jobs: Sequence[Job], day: int, speed: float) -> list[Job]:
    """Returns the parts of the jobs that fall on that day, with their times divided by `speed`."""
    first = min(job.submit for job in jobs) + (day - 1) * DAY
    spans = ((job, max(job.submit - first, 0), min(job.submit + job.duration - first, DAY)) for job in jobs)
    parts = [replace(job, submit=a / speed, duration=(b - a) / speed) for job, a, b in spans if b > a]
    return sorted(parts, key=lambda job: job.submit)


async def submit(rack: Rack, jobs: Sequence[Job]) -> None:
    began = time.monotonic()
    for number, job in enumerate(jobs):
        await asyncio.sleep(began + job.submit - time.monotonic())
        cpu, memory, gpus = (
            f"{job.requests[CPU]}m",
            str(job.requests[MEMORY]),
            job.requests.get(GPU, 0) // 1000,
        )
        options = {
            "cpu": cpu,
            "memory": memory,
            "gpus": gpus,
            "run_s": job.duration,
            "restartPolicy": "Never",
        }
        await rack.api.create(workloads.pod(f"job-{number:06}", **options))


async def replay(
    plane: ControlPlane,
    machines: Sequence[MachineDescription],
    jobs: Sequence[Job],
    timers: Config,
    boot_s: float,
) -> tuple[float, int]:
    """Returns the machine-hours until the last job has ended, and the number of boots."""
    settings = {Config.model_fields[key].alias or key: f"{getattr(timers, key)}s" for key in TIMERS}
    settings |= {"verifyWake": False, "pollInterval": "250ms", "drain": {"settle": "0s"}}
    async with Rack(plane, plane.directory) as rack:
        await rack.add(
            "relay", managed=False, cpus=1, memory_gib=1, taints=[{"key": "relay", "effect": "NoSchedule"}]
        )
        for it in machines:
            size = {"cpus": it.capacity[CPU] // 1000, "memory_gib": it.capacity[MEMORY] >> 30}
            await rack.add(
                it.name, **size, gpus=it.capacity.get(GPU, 0) // 1000, off_since="true", boot_s=boot_s
            )
        with Controller(rack, await least_rights_token(rack.api), settings) as controller:
            await controller.start()
            seconds, last = 0.0, time.monotonic()
            finished: set[str] = set()  # By name, as a pod that has ended may be deleted.
            longest = 2 * max(job.submit + job.duration for job in jobs)
            async with asyncio.timeout(longest), asyncio.TaskGroup() as group:
                group.create_task(submit(rack, jobs))
                while len(finished) < len(jobs):
                    await asyncio.sleep(_SAMPLE_S)
                    finished.update(pod["metadata"]["name"] for pod in rack.pods() if is_finished(pod))
                    seconds += (len(machines) - len(rack.off())) * (time.monotonic() - last)
                    last = time.monotonic()
        if rack.lost_pods:
            sys.exit(f"Lost: {rack.lost_pods}")
        return seconds / 3600, len(rack.did("power-on"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="a folder with machines.csv and jobs.csv")
    parser.add_argument("--day", type=int, default=2, help="counted from 1")
    parser.add_argument("--speed", type=float, default=120)
    options = parser.parse_args()
    machines, speed = read_machines(options.trace / "machines.csv"), options.speed
    jobs = sped_up_day(read_jobs(options.trace / "jobs.csv"), options.day, speed)
    timers = Config(**{key: getattr(Config(), key) / speed for key in TIMERS})
    simulated = Simulator(machines, timers, BOOT_S / speed).run(jobs)
    expected = machine_hours(simulated.machines_on)
    with tempfile.TemporaryDirectory(prefix="cba-") as directory, ControlPlane(Path(directory)) as plane:
        hours, boots = asyncio.run(replay(plane, machines, jobs, timers, BOOT_S / speed))
    floor = machine_hours(simulated.floor) * speed
    print(f"Day {options.day}: {len(jobs)} jobs, {speed:g} times as fast. Floor: {floor:.1f} machine-hours")
    print(f"Simulated: {expected * speed:.1f} machine-hours, {simulated.summary.boots} boots")
    print(f"Sandbox: {hours * speed:.1f} machine-hours, {boots} boots; {hours / expected - 1:+.1%}")
    if abs(hours / expected - 1) > MOST_APART:
        sys.exit(f"Missed: the target is {MOST_APART:.0%}")


if __name__ == "__main__":
    main()
