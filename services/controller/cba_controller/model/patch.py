"""A change to one Node that touches only our keys."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from cba_controller.model.constraints import Labels, Taint
from cba_controller.model.marks import NodeAnnotations
from cba_controller.model.records import Node


class NodePatch(Struct, frozen=True):
    """The changes to make. A label or annotation set to None is removed, and a field left None stays."""

    labels: Mapping[str, str | None] = {}
    annotations: Mapping[str, str | None] = {}
    cordoned: bool | None = None
    taints: tuple[Taint, ...] | None = None

    def applied_to(self, node: Node) -> Node:
        """Returns the node as the API server would after this patch, but with its old version."""
        annotations = _merged(node.annotations, self.annotations)
        return replace(
            node,
            labels=_merged(node.labels, self.labels),
            annotations=annotations,
            marks=NodeAnnotations.read(annotations),
            cordoned=node.cordoned if self.cordoned is None else self.cordoned,
            taints=node.taints if self.taints is None else self.taints,
        )


def _merged(current: Labels, changes: Mapping[str, str | None]) -> Labels:
    return {key: value for key, value in {**current, **changes}.items() if value is not None}
