"""Finds running pods by name for the dashboard. The status lists none, as there may be very many."""

from itertools import islice

from cba_controller.model import Snapshot

MOST_WORDS = 5
MOST_PER_NODE = 3


def pods_matching(snapshot: Snapshot, search: str) -> dict[str, list[str]]:
    """Returns, by node, a few of the workload pods whose `namespace/name` holds one of the words."""
    words = search.lower().split()[:MOST_WORDS]
    found = {}
    for node, pods in snapshot.bound.items():
        keys = (pod.key for pod in pods.workload if any(word in pod.key for word in words))
        if first := list(islice(keys, MOST_PER_NODE)):
            found[node] = first
    return found
