"""What a power driver is. This module is public: plug-ins are written against it.

A driver has the methods of those Protocols that it can honour, and each is safe to call twice. A method
fails by raising Refused if it certainly did nothing, Denied for a wrong login, and else PowerError.
The message is shown to users, so it must hold no secret.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from cba_controller.model import Denied, PowerError, Refused

__all__ = [
    "Checks",
    "CutsPower",
    "Denied",
    "DriverFactory",
    "Machine",
    "PowerError",
    "PowersOff",
    "PowersOn",
    "ReadsPower",
    "ReadsWatts",
    "Reboots",
    "Refused",
]


@dataclass(frozen=True, slots=True)
class Machine:
    """The machine that a driver is to act on.

    Only `name` can be trusted. A node reports its own `ip` and `mac`, which are empty when unknown.
    """

    name: str
    ip: str = ""
    mac: str = ""


@runtime_checkable
class PowersOn(Protocol):
    """A driver that can start a machine."""

    async def power_on(self, machine: Machine) -> None: ...


@runtime_checkable
class PowersOff(Protocol):
    """A driver that can shut a machine down."""

    async def power_off(self, machine: Machine) -> None:
        """Asks for a graceful shutdown, and returns once that is accepted."""


@runtime_checkable
class CutsPower(Protocol):
    """A driver that can switch a machine off by force."""

    async def cut_power(self, machine: Machine) -> None:
        """Cuts the power. Called only in a profile with `hardOff`, after a drain and a graceful try."""


@runtime_checkable
class Reboots(Protocol):
    """A driver that can reboot a machine."""

    async def reboot(self, machine: Machine) -> None: ...


@runtime_checkable
class ReadsPower(Protocol):
    """A driver that can tell whether a machine is on."""

    async def is_on(self, machine: Machine) -> bool: ...


@runtime_checkable
class ReadsWatts(Protocol):
    """A driver that can measure what a machine draws."""

    async def read_watts(self, machine: Machine) -> float:
        """Returns the draw now, whether the machine is on or off. It is cancelled for a power action."""


@runtime_checkable
class Checks(Protocol):
    """A driver that can test its access to a machine."""

    async def check(self, machine: Machine) -> None:
        """Changes nothing, and raises if the driver would fail. The machine then stays on."""


class DriverFactory(Protocol):
    """What an entry point in the group `cba.drivers` names: usually the driver's class."""

    def __call__(self, settings: Mapping[str, Any], /) -> object:
        """Makes a driver from its settings. Raises ValueError if they are bad."""
