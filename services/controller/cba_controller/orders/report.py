"""The controller's published status, together with how far a command can rely on it."""

from dataclasses import dataclass
from functools import cached_property

from cba_controller.status.banners import caveats
from cba_controller.status.schema import STATUS_VERSION, NodeStatus, Status

_NO_STATUS = Status(STATUS_VERSION, 0)


@dataclass(frozen=True)
class Report:
    """The last status that the controller published, or an empty one if there is none to read."""

    status: Status = _NO_STATUS
    outage: str = ""
    """Why the status is missing or out of date, with the fix. Empty while the controller runs."""

    @property
    def has_status(self) -> bool:
        return self.status is not _NO_STATUS

    @cached_property
    def nodes(self) -> dict[str, NodeStatus]:
        return {node.name: node for node in self.status.nodes}

    @property
    def stale(self) -> str:
        """Why the status may not match the cluster, or an empty string."""
        return self.outage or self.status.stale

    @property
    def inactive(self) -> str:
        """Why the controller does nothing at all, or an empty string."""
        if self.status.dry_run and not self.outage:
            return "the controller is in a dry run and carries out nothing: set dryRun to false"
        return self.outage

    @property
    def ignores_orders(self) -> str:
        """Why the controller carries out no orders, or an empty string."""
        if self.status.released and not self.inactive:
            return "`cba release` has halted the controller: run `cba release --undo`"
        return self.inactive

    @property
    def caveats(self) -> list[str]:
        """The warnings to show with anything that is taken from this status."""
        stale = [f"STALE: {self.stale}."] if self.stale else []
        return [*stale, *(f"{each.title.upper()}: {each.text}." for each in caveats(self.status))]
