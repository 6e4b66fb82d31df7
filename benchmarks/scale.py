"""The real controller against a real API server, at 1,000 nodes or more. It prints a Markdown table."""

import argparse
import asyncio
import math
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from benchmarks.scale_cluster import PODS_PER_NODE, REPLICAS, ScaleSettings
from benchmarks.scale_run import CHANGES_PER_SECOND, NEVER, Figures, Run, progress
from benchmarks.scale_stage import staged
from cba_sandbox.errors import SandboxError


class FigureRow(NamedTuple):
    """One row of the table: how to read its figure, how to show it, and its targets."""

    title: str
    read: Callable[[Figures], float]
    form: str
    targets: Mapping[int, float] = {}
    """The most that is allowed, for up to that number of nodes."""
    applies: Callable[[ScaleSettings], object] = lambda _: True

    def target(self, figures: Figures) -> float | None:
        return next((most for nodes, most in self.targets.items() if figures.scenario.nodes <= nodes), None)

    def misses(self, figures: Figures) -> bool:
        target = self.target(figures)
        return self.read(figures) > target if target is not None else self.read(figures) == NEVER

    def cell(self, figures: Figures) -> str:
        value, target = self.read(figures), self.target(figures)
        text = "no answer in time" if value == NEVER else self.form.format(value)
        notes = ["**missed**"] if self.misses(figures) else []
        if target is not None:
            notes.append(f"target {target:,g}")
        return f"{text} ({': '.join(notes)})" if notes else text


def _queue_growth(figures: Figures) -> float:
    return NEVER if figures.half_queue_plan == NEVER else figures.plan / figures.half_queue_plan


def _has_queue(scenario: ScaleSettings) -> bool:
    return scenario.pending > 0


MOST_NODES = 20_000
MOST_PENDING = 100_000
_START = {1000: 10, 5000: 60}
_WAKE = {1000: 1, 5000: 2}
ROWS = (
    FigureRow("Start to first decision, loads read", lambda f: f.first_decision, "{:.1f} s", _START),
    FigureRow(
        "Start to first wake for the queue", lambda f: f.first_queue_wake, "{:.1f} s", _START, _has_queue
    ),
    FigureRow("Start until every node is a candidate", lambda f: f.all_judged, "{:.1f} s"),
    FigureRow("CPU time of the start, controller", lambda f: f.start_cpu, "{:.1f} s"),
    FigureRow("CPU time of the start, API server", lambda f: f.start_server_cpu, "{:.1f} s"),
    FigureRow("Unschedulable pod to wake request, slowest of 5", lambda f: max(f.wakes), "{:.2f} s", _WAKE),
    FigureRow("The same, median", lambda f: statistics.median(f.wakes), "{:.2f} s"),
    FigureRow(
        "One plan, mean",
        lambda f: 1000 * f.plan,
        "{:,.0f} ms",
        {1000: 250, 5000: 1500},
        lambda scenario: not scenario.pending,
    ),
    FigureRow(
        "One plan behind the queue, mean",
        lambda f: 1000 * f.plan,
        "{:,.0f} ms",
        {1000: 500, 5000: 1500},
        _has_queue,
    ),
    FigureRow(
        "The same, behind half the queue", lambda f: 1000 * f.half_queue_plan, "{:,.0f} ms", {}, _has_queue
    ),
    FigureRow(
        "Growth of a plan, from half the queue to the whole",
        _queue_growth,
        "{:.1f}x",
        {MOST_NODES: 2.5},
        _has_queue,
    ),
    FigureRow(
        "Drains that did not start, or did not last",
        lambda f: f.drains_missing,
        "{}",
        {MOST_NODES: 0},
        lambda scenario: scenario.drains,
    ),
    FigureRow("Candidates whose pods one plan places", lambda f: f.simulated, "{:,}"),
    FigureRow("Peak memory", lambda f: f.peak_memory, "{:.0f} MiB", {1000: 200, 5000: 600}),
    FigureRow("API calls in an idle minute", lambda f: f.idle_calls, "{}", {1000: 15, 5000: 15}),
    FigureRow("CPU time of an idle minute", lambda f: f.idle_cpu, "{:.1f} s"),
    FigureRow("The same with the whole load strategy", lambda f: f.idle_cpu_reading_all_loads, "{:.1f} s"),
    FigureRow(
        "The first as a share of the second",
        lambda f: f.idle_cpu / f.idle_cpu_reading_all_loads,
        "{:.2f}",
        {MOST_NODES: 0.5},
    ),
    FigureRow("Churn: pod changes a second", lambda f: f.changes_per_second, "{:.0f}"),
    FigureRow("Churn: pod to wake request, slowest of 5", lambda f: max(f.busy_wakes), "{:.2f} s", _WAKE),
    FigureRow("Churn: share of one core", lambda f: f.busy_cores, "{:.0%}"),
    FigureRow("Longest stall of the event loop", lambda f: f.stall, "{:.2f} s"),
    FigureRow("Longest gap between Lease renewals", lambda f: f.renewal_gap, "{:.1f} s", {MOST_NODES: 10}),
    FigureRow("Times that the Lease was lost", lambda f: f.leases_lost, "{}", {MOST_NODES: 0}),
)


def table(rows: list[FigureRow], results: Mapping[int, Figures], churn_s: float) -> str:
    """With several sizes, the last column divides the largest one's figure by the smallest one's."""
    smallest, largest = min(results), max(results)
    lines = [
        ["", *(f"{nodes:,} nodes" for nodes in results), f"Growth, for {largest / smallest:g}x the nodes"]
    ]
    lines.append(["---"] * len(lines[0]))
    for row in rows:
        base, top = row.read(results[smallest]), row.read(results[largest])
        growth = f"{top / base:.1f}x" if base and math.isfinite(base + top) else ""
        lines.append([row.title, *map(row.cell, results.values()), growth])
    series = (", ".join(f"{mib:.0f}" for mib in figures.busy_memory) for figures in results.values())
    lines.append([f"Churn: MiB of memory, every {churn_s / 5:g} s", *series, ""])
    return "\n".join(f"| {' | '.join(line if len(results) > 1 else line[:-1])} |" for line in lines)


async def measure(scenario: ScaleSettings, churn_s: float) -> Figures:
    pods = scenario.nodes * PODS_PER_NODE + scenario.pending
    progress(f"{scenario.nodes:,} nodes: writing {pods:,} pods into etcd")
    with tempfile.TemporaryDirectory(prefix="cba-scale-") as directory:
        async with staged(Path(directory), scenario) as stage:
            return await Run(stage).measure(churn_s)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="It exits with 1 if a target is missed.")
    parser.add_argument(
        "--nodes", type=int, nargs="+", default=[1000], help="default 1000; 5000 takes over 20 GB of memory"
    )
    parser.add_argument("--drains", type=int, default=20, help="drains under way throughout (default 20)")
    parser.add_argument(
        "--pending",
        type=int,
        default=10_000,
        help="Pending pods, each with labels of its own (default 10000)",
    )
    parser.add_argument(
        "--churn",
        type=float,
        default=20,
        metavar="SECONDS",
        help=f"how long {CHANGES_PER_SECOND} pods a second change (default 20; for a soak, 600)",
    )
    options = parser.parse_args()
    sizes = sorted(set(options.nodes))
    for flag, values, least, most in (
        ("--nodes", sizes, 2 * REPLICAS, MOST_NODES),
        ("--drains", [options.drains], 0, sizes[0] // 5),
        ("--pending", [options.pending], 0, MOST_PENDING),
        ("--churn", [options.churn], 0, 36_000),
    ):
        if not all(least <= value <= most for value in values):
            parser.error(f"{flag} must be from {least} to {most}")
    scenarios = [ScaleSettings(nodes, options.drains, options.pending) for nodes in sizes]
    busy_before = os.getloadavg()[0]
    try:
        results = {scenario.nodes: asyncio.run(measure(scenario, options.churn)) for scenario in scenarios}
    except SandboxError as error:
        sys.exit(f"the benchmark failed: {error}")
    rows = [row for row in ROWS if row.applies(scenarios[0])]
    print(table(rows, results, options.churn))
    print(f"\nWith {options.drains} drains under way and {options.pending:,} Pending pods.")
    print(f"{os.cpu_count()} cores, with a load average of {busy_before:.1f} before the run.")
    return int(any(row.misses(figures) for row in rows for figures in results.values()))


if __name__ == "__main__":
    sys.exit(main())
