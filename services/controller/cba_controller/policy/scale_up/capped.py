"""Finds the waiting pods that a machine would wake for, were it not for a ceiling."""

from collections.abc import Sequence

from cba_controller.lifecycle.awake import as_awake
from cba_controller.model import Pod, Verdict, findings
from cba_controller.policy.ceilings import verdict_of
from cba_controller.policy.context import PlanContext
from cba_controller.policy.scale_up.pool import SleeperPool
from cba_controller.scheduling.shapes import Shape
from cba_controller.scheduling.simulation import Simulation


def ceiling_verdicts(context: PlanContext, pool: SleeperPool, pods: Sequence[Pod]) -> dict[str, Verdict]:
    """Returns a verdict for each pod that, taken alone, fits on a sleeper that a ceiling keeps off."""
    capped = {node.name: node for node in pool.kept_off_by_ceilings()}
    if not capped:
        return {}
    simulation = Simulation(context.snapshot, (), capped)
    for node in capped.values():
        simulation.wake(as_awake(node))
    by_shape: dict[Shape, Verdict | None] = {}
    verdicts = {}
    for pod in simulation.with_room(pods):
        if (shape := simulation.shape(pod)) not in by_shape:
            by_shape[shape] = None
            name = simulation.find_place(pod)
            if name and (ceiling := pool.admission.headroom.exceeded_with(capped[name])):
                by_shape[shape] = Verdict(findings.AWAITS_CEILING, name, cause=verdict_of(ceiling))
        if verdict := by_shape[shape]:
            verdicts[pod.key] = verdict
    return verdicts
