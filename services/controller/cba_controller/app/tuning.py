"""Tunes the interpreter for a long-lived process that plans in threads beside its event loop."""

import ctypes
import gc
import platform
import sys

_ALLOCATIONS_BETWEEN_COLLECTIONS = 5000
_THREAD_TURN = 0.001
"""While a thread plans, each callback of the event loop may wait this long. Python's default is 5 ms."""
_M_ARENA_MAX = -8


def tune_interpreter() -> None:
    """Sets how threads take turns, and how memory is collected. Call it once the code is loaded."""
    sys.setswitchinterval(_THREAD_TURN)
    gc.freeze()  # The libraries stay for good, so no collection need look at them again.
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    if platform.libc_ver()[0] == "glibc":
        # Otherwise each thread gets a heap of its own, which keeps the space of its largest plan.
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
