"""The time by which savings are counted: the wall clock's, less its jumps."""

from collections.abc import Callable

from cba_controller.status.ledger import HOUR

SETTLE_SECONDS = 300
"""A time that came as a surprise is believed once it has held for this long."""
_DRIFT_SECONDS = 1
_LONGEST_GAP = 24 * HOUR
_LONGEST_LAG = HOUR
"""A shorter lag behind the ledger is waited out, so that leaders whose clocks differ count nothing twice."""


class LedgerClock:
    """Checks the wall clock against a monotonic one, and against the time that the ledger has reached."""

    def __init__(self, wall: Callable[[], float], monotonic: Callable[[], float]) -> None:
        self._wall, self._monotonic = wall, monotonic
        self._agreed_at = monotonic()
        self._offset = wall() - self._agreed_at
        self._doubted_at: float | None = None

    def stretch(self, until: float) -> tuple[float, float] | None:
        """Returns the start and end of the time since a ledger's `until`, or None while that is in doubt."""
        wall, ticks = self._wall(), self._monotonic()
        now = ticks + self._offset
        jump = wall - now
        has_jumped = abs(jump) > _DRIFT_SECONDS
        # If the wall clock has come back to the ledger, it was its earlier time that was wrong.
        is_corrected = self._doubted_at is not None and _follows(until, wall)
        if not has_jumped or is_corrected or ticks - self._agreed_at >= SETTLE_SECONDS:
            if has_jumped and until and _follows(until, now):
                until += jump
            now, self._offset, self._agreed_at = wall, wall - ticks, ticks
        if until and not _follows(until, now):
            if self._doubted_at is None:
                self._doubted_at = ticks
            if (waited := ticks - self._doubted_at) < SETTLE_SECONDS:
                return None
            until = min(until, now - waited)
        self._doubted_at = None
        return until, now


def _follows(until: float, now: float) -> bool:
    return -_LONGEST_LAG <= now - until <= _LONGEST_GAP
