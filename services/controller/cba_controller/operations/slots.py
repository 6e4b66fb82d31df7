"""The stored `maxConcurrentPowerOffs` slots, one for each node that is being emptied or stopped."""

from msgspec.structs import replace

from cba_controller.model import ClusterState
from cba_controller.operations.context import OperationContext


async def claim(context: OperationContext, name: str) -> bool:
    """Takes a slot for the node, and returns whether one was free or its own already."""

    def with_slot(state: ClusterState) -> ClusterState:
        return replace(state, slots=(*state.slots, name)) if is_free(context, state, name) else state

    return name in (await context.cluster.update_state(with_slot)).slots


def is_free(context: OperationContext, state: ClusterState, name: str) -> bool:
    return name not in state.slots and len(state.slots) < context.config.max_concurrent_power_offs


async def release(context: OperationContext, name: str) -> None:
    await context.cluster.update_state(
        lambda state: replace(state, slots=tuple(other for other in state.slots if other != name))
    )
