"""Rewords a plan that is not carried out, so that it says what would happen."""

import dataclasses
from collections.abc import Mapping
from functools import cache

from msgspec.structs import replace

from cba_controller.lifecycle.phase import phase_of
from cba_controller.model import Phase, Plan, Snapshot, Verdict, findings


def as_dry_run(plan: Plan, snapshot: Snapshot) -> Plan:
    """Returns the plan with "would" in every verdict and Event that tells of an action."""

    @cache
    def reworded(verdict: Verdict) -> Verdict:
        wording, node = findings.IN_A_DRY_RUN.get(verdict.finding), snapshot.nodes.get(verdict.node)
        if not wording or (node and phase_of(node) is Phase.WAKING):  # A live controller is at work on it.
            return verdict
        return replace(verdict, finding=verdict.finding._replace(wording=wording))

    def each(verdicts: Mapping[str, Verdict]) -> dict[str, Verdict]:
        return {key: reworded(verdict) for key, verdict in verdicts.items()}

    return dataclasses.replace(
        plan,
        nodes=each(plan.nodes),
        pods=each(plan.pods),
        replacements=each(plan.replacements),
        events=tuple(
            event if isinstance(event.message, str) else replace(event, message=reworded(event.message))
            for event in plan.events
        ),
    )
