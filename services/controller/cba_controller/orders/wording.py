"""Phrases that orders and the command line both use."""

from cba_controller.status.schema import NodeStatus, PendingPod, Queued, Replacing


def explanation(entry: NodeStatus | PendingPod | Queued | Replacing) -> str:
    """Returns the controller's verdict on a node or a pod, as `Reason: detail`."""
    return ": ".join(filter(None, (entry.reason, entry.detail)))


def age(seconds: float) -> str:
    """Formats a length of time as kubectl does: `45s`, `12m`, `3h5m`, `9d`."""
    whole = max(int(seconds), 0)
    if whole < 120:
        return f"{whole}s"
    if whole < 7200:
        return f"{whole // 60}m"
    return f"{whole // 3600}h{whole // 60 % 60}m" if whole < 2 * 86400 else f"{whole // 86400}d"


def counted(number: int, noun: str) -> str:
    """Returns `1 node`, or `2 nodes`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
