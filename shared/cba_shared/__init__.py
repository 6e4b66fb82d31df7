"""What the controller and the agents have in common."""

from functools import cache
from importlib import metadata


@cache
def version() -> str:
    """The version of the installed distribution."""
    return metadata.version("cluster-bare-autoscaler")
