"""The simulator's loop.

It skips from one event to the next: a job comes or ends, a machine is up, or a timer of the plan runs out.
"""

import dataclasses
import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from msgspec import Struct, field

from cba_controller.config.schema import Config
from cba_controller.lifecycle import transitions
from cba_controller.model import (
    Action,
    ActionKind,
    Memory,
    Owner,
    Plan,
    Pod,
    SchedulingConstraints,
    WakeTrigger,
)
from cba_controller.policy.planner import plan
from cba_controller.policy.strategy import Strategy
from cba_controller.simulator.cluster import SimulatedCluster
from cba_controller.simulator.floor import Curve, floor_curve, machine_hours
from cba_controller.simulator.scoring import Scheduler
from cba_controller.simulator.workload import Job, MachineDescription

MONDAY = datetime(2024, 1, 1, tzinfo=UTC).timestamp()
"""Second 0 of a workload that has no dates, for the sake of schedules."""
LONG_WAIT = 30
USUAL_RESUME_TIME = 20
_REACTION = 1
"""After it has acted, the controller plans again this much later."""
_GIVE_UP_AFTER = 8 * 86400
"""With jobs waiting and none running for this long, not even a weekly schedule will help."""


class Summary(Struct, frozen=True, rename="camel"):
    """The figures of one run, as `cba simulate -o json` prints them."""

    machine_hours: float
    floor_machine_hours: float
    always_on_machine_hours: float
    boots: int
    wait_seconds_p99: float
    jobs_finished: int
    jobs_evicted: int
    jobs_never_started: int
    taint_writes: int
    jobs_waited_over_30s: int = field(name="jobsWaitedOver30s")
    kwh: float | None
    """What the machines draw at idle while they are on. None unless the watts of each are known."""
    always_on_kwh: float | None
    kwh_saved: float | None


@dataclass(frozen=True, slots=True)
class Outcome:
    """The result of one run: its figures, and the curves for a plot."""

    summary: Summary
    machines_on: Curve
    floor: Curve
    unplaceable: Sequence[str]
    """Jobs that fit on no machine. They are left out."""


@dataclass
class Simulator:
    """Replays jobs on simulated machines, which the real planner switches. Each instance runs once."""

    machines: Sequence[MachineDescription]
    config: Config
    boot_time: float
    strategies: Sequence[Strategy] = ()
    scheduler: Scheduler = Scheduler.SPREAD
    resume_time: float = USUAL_RESUME_TIME
    """For the machines that the config has suspend."""

    def __post_init__(self) -> None:
        self._jobs: list[Job] = []
        self._pods: list[Pod] = []
        self._waits: dict[int, float] = {}
        self._endings: list[tuple[float, int, Pod]] = []
        self._booting: dict[str, tuple[float, Action]] = {}
        self._needs: dict[object, SchedulingConstraints] = {}
        self._machines_on: Curve = [(0, 0)]
        self._on_since: dict[str, float] = {}
        self._seconds_on: dict[str, float] = defaultdict(float)
        self._boots = self._finished = self._evicted = self._taint_writes = 0

    def run(self, jobs: Sequence[Job], progress: Callable[[int], None] = lambda _: None) -> Outcome:
        """Runs until the last job ends. `progress` is called with the number of finished jobs."""
        # It carries out no reboot, so a machine that asked for one would be woken for it again and again.
        self.config = self.config.model_copy(update={"max_suspended_per_boot": 0})
        self._cluster = SimulatedCluster(self.machines, self.config, self.scheduler, len(jobs))
        unplaceable = self._take_in(jobs)
        start = self._now = self._start
        for name, node in self._cluster.nodes.items():
            if node.ready:
                self._switch(name, on=True)
        memory, submitted, last_work = Memory(start), 0, start
        while self._finished < len(self._jobs) and self._now < last_work + _GIVE_UP_AFTER:
            submitted = self._submit(submitted)
            self._advance()
            progress(self._finished)
            decided = self._plan(memory)
            memory = decided.memory
            for action in decided.actions:
                self._carry_out(action)
            work = [end for end, _, _ in self._endings[:1]]
            work += (start + job.submit for job in self._jobs[submitted : submitted + 1])
            last_work = max([last_work, *work])
            again = self._now + _REACTION if decided.actions else decided.next_deadline
            if self._finished < len(self._jobs):
                boots = (up for up, _ in self._booting.values())
                self._now = min(*work, *boots, again, last_work + _GIVE_UP_AFTER)
        for name in list(self._on_since):
            self._switch(name, on=False)
        floor = floor_curve(self.machines, self._jobs)
        return Outcome(self._summary(floor, len(jobs)), self._machines_on, floor, unplaceable)

    def _plan(self, memory: Memory) -> Plan:
        if self._cluster.is_saturated:  # There is nothing to wake, and nothing to spare.
            return Plan(Memory(self._start))
        running = {name: action for name, (_, action) in self._booting.items()}
        snapshot = self._cluster.snapshot(running, self._now)
        return plan(snapshot, memory, self.config, self._now, self.strategies)

    def _take_in(self, jobs: Sequence[Job]) -> list[str]:
        """Makes a pod of each job, and counts their times from the start. Returns those that fit nowhere."""
        first = min((job.submit for job in jobs if job.is_dated), default=0)
        self._start, unplaceable = first or MONDAY, []
        for job in sorted(jobs, key=lambda job: job.submit):
            name, needs = str(len(self._jobs)), self._needs_of(job)
            kind, restarts = ("ReplicaSet", "Always") if job.movable else ("Job", "Never")
            pod = Pod("jobs", name, name, needs=needs, owner=Owner(kind, name), restart_policy=restarts)
            if self._cluster.suitable(pod):
                self._jobs.append(dataclasses.replace(job, submit=job.submit - first))
                self._pods.append(pod)
            else:
                unplaceable.append(job.name)
        return unplaceable

    def _needs_of(self, job: Job) -> SchedulingConstraints:
        """Jobs that ask for the same share one object, as the pods of a real cluster do."""
        key = frozenset(job.requests.items()), frozenset(job.node_selector.items()), job.tolerations
        needs = SchedulingConstraints(job.requests, job.node_selector, tolerations=job.tolerations)
        return self._needs.setdefault(key, needs)

    def _submit(self, number: int) -> int:
        """Queues the jobs that are due, from this one on. Returns the number of the next."""
        while number < len(self._jobs) and self._start + self._jobs[number].submit <= self._now:
            self._cluster.submit(self._pods[number])
            number += 1
        return number

    def _advance(self) -> None:
        """Ends the jobs and the boots that are due, and starts the waiting jobs that fit."""
        cluster, now = self._cluster, self._now
        while self._endings and self._endings[0][0] <= now:
            cluster.remove(heapq.heappop(self._endings)[2])
            self._finished += 1
        self._start_jobs()
        # No two real machines come up in the same instant, so the queue fills one before the next is there.
        for name in [name for name, (up, _) in self._booting.items() if up <= now]:
            del self._booting[name]
            cluster.patch(name, transitions.booted(cluster.set_ready(name, True), now, self.config))
            self._start_jobs()

    def _start_jobs(self) -> None:
        for pod in self._cluster.schedule():
            job = self._jobs[number := int(pod.name)]
            waited = self._waits.setdefault(number, self._now - self._start - job.submit)
            # A replica that was moved ends when it would have. A job that was evicted starts from zero.
            began = self._start + job.submit + waited if job.movable else self._now
            heapq.heappush(self._endings, (max(began + job.duration, self._now), number, pod))

    def _carry_out(self, action: Action) -> None:
        """Applies one action of the plan. A wake takes the boot time; a drain and a power-off none."""
        cluster, now, name = self._cluster, self._now, action.node
        if isinstance(action.cause, WakeTrigger):
            cluster.patch(name, transitions.waking(cluster.nodes[name], now, action.cause))
            seconds = self.resume_time if cluster.capabilities[name].suspends else self.boot_time
            self._booting[name] = (now + seconds, action)
            self._boots += 1
            self._switch(name, on=True)
        elif action.verb is ActionKind.POWER_OFF and action.cause:
            self._evict_from(name)
            node = cluster.patch(
                name,
                transitions.draining(cluster.nodes[name], now, action.cause, test_wake=False, learned={}),
            )
            resumes = 0 if cluster.capabilities[name].suspends else None
            cluster.patch(name, transitions.stopping(node, now, not_after=0, resumes=resumes))
            cluster.patch(name, transitions.off(cluster.set_ready(name, False), now))
            self._switch(name, on=False)
        elif action.patch:
            cluster.patch(name, action.patch)
            self._taint_writes += action.patch.taints is not None

    def _evict_from(self, name: str) -> None:
        """Queues the node's pods again. Jobs are among them only if the config lets Jobs be evicted."""
        if pods := self._cluster.bound[name].pods:
            for pod in pods:
                self._cluster.remove(pod)
                self._cluster.submit(pod)
            self._evicted += sum(pod.owner_kind == "Job" for pod in pods)
            self._endings = sorted(ending for ending in self._endings if ending[2].node != name)

    def _switch(self, name: str, *, on: bool) -> None:
        if on:
            self._on_since[name] = self._now
        else:
            self._seconds_on[name] += self._now - self._on_since.pop(name)
        self._machines_on.append((self._now - self._start, len(self._on_since)))

    def _summary(self, floor: Curve, jobs: int) -> Summary:
        waits = sorted(self._waits.values()) or [0]
        span = max((job.submit + job.duration for job in self._jobs), default=0)
        # Where jobs had to queue, an always-on cluster would have run for longer too.
        span = max(span, self._now - self._start - self.boot_time - _REACTION) if self._finished else span
        kwh, always_on_kwh = self._kwh(self._seconds_on), self._kwh(dict.fromkeys(self._cluster.nodes, span))
        return Summary(
            machine_hours=round(machine_hours(self._machines_on), 2),
            floor_machine_hours=round(machine_hours(floor), 2),
            always_on_machine_hours=round(len(self.machines) * span / 3600, 2),
            boots=self._boots,
            wait_seconds_p99=round(waits[math.ceil(0.99 * len(waits)) - 1], 1),
            jobs_finished=self._finished,
            jobs_evicted=self._evicted,
            jobs_never_started=jobs - len(self._waits),
            taint_writes=self._taint_writes,
            jobs_waited_over_30s=sum(wait > LONG_WAIT for wait in waits),
            kwh=kwh,
            always_on_kwh=always_on_kwh,
            kwh_saved=None if kwh is None or always_on_kwh is None else round(always_on_kwh - kwh, 3),
        )

    def _kwh(self, seconds_on: Mapping[str, float]) -> float | None:
        """Returns what the machines draw at idle in these times, or None if the watts of one are unknown."""
        joules = 0.0
        for name, power in self._cluster.capabilities.items():
            if power.idle_watts is None:
                return None
            joules += power.idle_watts * seconds_on.get(name, 0)
        return round(joules / 3.6e6, 3)
