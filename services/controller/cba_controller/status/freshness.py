"""The one definition of a stale status, for the dashboard and for `cba`."""

from cba_controller.kube.lease import Leader, LeaseTimings
from cba_controller.model.times import format_time
from cba_controller.status.schema import Status

NEW_LEADER = "a new leader has not published its status yet"
LEASE_SILENT_SECONDS = LeaseTimings().held_for
"""A leader stops acting when it has not renewed the Lease for this long."""


def has_new_leader(status: Status, leader: Leader | None) -> bool:
    """Whether a replica other than the status's author is known to lead now."""
    return bool(leader and leader.identity not in ("", status.controller) and not _is_silent(leader))


def why_not_current(status: Status, leader: Leader | None, now: float) -> str:
    """Returns why a published status is stale, or "" if its author still runs and leads.

    `leader` is None if there is no Lease, or if we may not read it.
    """
    if has_new_leader(status, leader) and not status.dry_run:
        return NEW_LEADER
    if status.is_old(now):
        what = "stopped" if status.stopped else "last published"
        return f"the controller {what} at {format_time(status.generated_at)}"
    if leader and not status.dry_run and (_is_silent(leader) or not leader.identity):
        return "no controller is renewing the Lease, so none leads"
    return ""


def _is_silent(leader: Leader) -> bool:
    return leader.silent_for > LEASE_SILENT_SECONDS
