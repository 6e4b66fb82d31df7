"""How many machines were on, against how many the work needed, over the last day."""

import bisect
from collections import Counter
from itertools import accumulate

from cba_controller.config.schema import Config
from cba_controller.lifecycle.scope import is_managed
from cba_controller.model import CPU, MEMORY, Plan, Reason, Snapshot
from cba_controller.model.constraints import is_device
from cba_controller.model.records import total_requests
from cba_controller.policy.usefulness import lasting_taints
from cba_controller.status.schema import ASLEEP, PowerState, UsagePoint
from cba_controller.status.states import state_of

KEEP_SECONDS = 24 * 3600
MOST_POINTS = 400
_WITHOUT_POWER = (*ASLEEP, PowerState.FAILED, PowerState.DOWN)
_COULD_RUN = (Reason.MACHINE_ON_ITS_WAY, Reason.CEILING)


def advance_usage(
    points: tuple[UsagePoint, ...], snapshot: Snapshot, plan: Plan, config: Config, now: float
) -> tuple[UsagePoint, ...]:
    """Returns the series with the present counts added if they are new. Older points are thinned to fit."""
    point = UsagePoint(int(now), *_counts(snapshot, plan, config))
    if points and (points[-1].on, points[-1].needed) == (point.on, point.needed):
        return points
    points = (*(each for each in points if each.at < point.at), point)
    while len(points) > 1 and points[1].at < now - KEEP_SECONDS:
        points = points[1:]
    half = MOST_POINTS // 2
    return (*points[:half:2], *points[half:]) if len(points) > MOST_POINTS else points


def _counts(snapshot: Snapshot, plan: Plan, config: Config) -> tuple[int, int]:
    """Returns the managed machines that are on, and the fewest whose capacity covers the summed requests."""
    nodes = [node for node in snapshot.nodes.values() if is_managed(node, config)]
    waiting = (p for p in snapshot.unbound if (v := plan.pods.get(p.key)) and v.reason in _COULD_RUN)
    wanted = Counter(total_requests(waiting))
    for node in nodes:
        wanted.update(snapshot.on(node.name).workload_requests)
    sizes = [node.allocatable if node.ready else node.history.capacity or node.allocatable for node in nodes]
    needed = _minimum(snapshot, config)
    for resource, amount in wanted.items():
        if amount and (resource in (CPU, MEMORY) or is_device(resource)):
            largest_first = sorted(filter(None, (size.get(resource) for size in sizes)), reverse=True)
            covering = bisect.bisect_left(list(accumulate(largest_first)), amount) + 1
            needed = max(needed, min(covering, len(largest_first)))
    return sum(state_of(node)[0] not in _WITHOUT_POWER for node in nodes), min(needed, len(nodes))


def _minimum(snapshot: Snapshot, config: Config) -> int:
    """Returns how many managed machines `minNodes` keeps on."""
    if config.min_nodes is not None:
        return config.min_nodes
    others = (node for node in snapshot.nodes.values() if not is_managed(node, config))
    return int(not any(node.ready and not node.cordoned and not lasting_taints(node) for node in others))
