"""A node's power state and a replacement's step, as people are shown them."""

from cba_controller.lifecycle.evidence import is_suspended
from cba_controller.lifecycle.phase import UNTOUCHED, phase_of
from cba_controller.model import Node, Phase, Replacement, Step
from cba_controller.status.schema import PowerState


def state_of(node: Node) -> tuple[PowerState, float]:
    """Returns the node's state, and since when it has been in it: 0 if that is unknown."""
    phase, since = phase_of(node), node.state.since
    if phase in UNTOUCHED:
        since = max(since, node.ready_changed)
    if phase is Phase.OFF and is_suspended(node):
        return PowerState.SUSPENDED, since
    return PowerState(phase.value), since


def step_name(entry: Replacement) -> str:
    """Returns how far a replacement has come. A reboot goes through the steps of a termination."""
    return "rebooting" if entry.is_reboot and entry.step in (Step.TERMINATING, Step.JOINING) else entry.step
