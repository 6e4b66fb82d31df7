"""Time-outs that a step of the wall clock cannot change."""

from cba_controller.operations.ports import Clock


class Timer:
    """Runs out after so many seconds on the monotonic clock."""

    def __init__(self, clock: Clock, seconds: float) -> None:
        self._clock = clock
        self._ends = clock.monotonic() + seconds

    @property
    def left(self) -> float:
        return max(self._ends - self._clock.monotonic(), 0)

    @property
    def expired(self) -> bool:
        return not self.left
