"""Nodes as users name them."""

from collections.abc import Collection, Iterable, Sequence
from difflib import get_close_matches
from typing import NamedTuple

from cba_controller.model.verdicts import name_list
from cba_controller.orders.failure import Failure


class Targets(NamedTuple):
    """The nodes that an order is for: by name, by label, or with neither, all."""

    names: Sequence[str] = ()
    selector: str = ""


def node_names(typed: Iterable[str]) -> list[str]:
    """Returns the names without repeats, and without the `node/` that `kubectl get -o name` prints."""
    return list(dict.fromkeys(name.strip().lower().rpartition("/")[2] for name in typed))


def unknown_node(missing: Sequence[str], known: Collection[str]) -> Failure:
    """Returns the error for names that match no node, with the nearest known name as a hint."""
    nearest = get_close_matches(missing[0], list(known), n=1)
    fix = f"did you mean {nearest[0]}?" if nearest else "`kubectl get nodes` lists them"
    return Failure(f"there is no node named {name_list([repr(name) for name in missing])}: {fix}")
