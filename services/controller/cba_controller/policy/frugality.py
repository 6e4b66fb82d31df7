"""Ranks machines by what it costs to have them on, so that the frugal one wakes first and sleeps last."""

import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

from cba_controller.model import CPU, MEMORY, Node, Snapshot
from cba_controller.policy.usefulness import accelerators_of

_ALIKE_WITHIN = 1.1
"""Machines whose watts or sizes differ by less count as equal, and still take turns."""

Cost = tuple[int, ...]
"""Only good for comparing: the machine with the lower one is the cheaper to have on."""


def draw_ranks(nodes: Iterable[Node], snapshot: Snapshot) -> dict[str, int]:
    """Returns 0 for the most frugal machines, 1 for the next, and so on. An unknown draw is middling."""
    return _ranks({node.name: snapshot.wiring_of(node.name).idle_watts for node in nodes})


def costs(nodes: Sequence[Node], snapshot: Snapshot) -> dict[str, Cost]:
    """Returns each machine's cost: by its idle draw, and where that does not tell them apart, by its size."""
    sizes = {node.name: node.history.capacity or node.allocatable for node in nodes}
    cores, memory = (_ranks({name: size.get(r) for name, size in sizes.items()}) for r in (CPU, MEMORY))
    draw = draw_ranks(nodes, snapshot)
    return {n.name: (draw[n.name], bool(accelerators_of(n)), cores[n.name], memory[n.name]) for n in nodes}


def _ranks(amounts: Mapping[str, float | None]) -> dict[str, int]:
    known = [each for each in amounts.values() if each is not None]
    middling = statistics.median_low(known) if known else 0
    rank_of: dict[float | None, int] = {}
    rank, least = -1, -1.0
    for each in sorted({*known, middling}):
        if each > least * _ALIKE_WITHIN:
            rank, least = rank + 1, each
        rank_of[each] = rank
    return {name: rank_of[middling if each is None else each] for name, each in amounts.items()}


def ranks_by_size(nodes: Iterable[Node], snapshot: Snapshot) -> dict[str, int]:
    """Returns `draw_ranks` among the machines of each size. One large one may beat many small ones."""
    sizes: dict[Hashable, list[Node]] = defaultdict(list)
    for node in nodes:
        is_known = snapshot.wiring_of(node.name).idle_watts is not None
        size = (
            (round(node.allocatable.get(CPU, 0) / 1000), frozenset(accelerators_of(node))) if is_known else ()
        )
        sizes[size].append(node)
    return {name: rank for alike in sizes.values() for name, rank in draw_ranks(alike, snapshot).items()}
