"""Reads a machine's draw from its Redfish chassis, in the older `Power` or the newer `EnvironmentMetrics`."""

from msgspec import Struct, field

from cba_controller.power.drivers.redfish_accounts import Link, Reader


class _SystemLinks(Struct, rename="pascal"):
    chassis: list[Link] = []


class _System(Struct, rename="pascal"):
    links: _SystemLinks = field(default_factory=_SystemLinks)


class _Chassis(Struct, rename="pascal"):
    power: Link | None = None
    environment_metrics: Link | None = None


class _PowerControl(Struct, rename="pascal"):
    power_consumed_watts: float | None = None


class _Power(Struct, rename="pascal"):
    power_control: list[_PowerControl] = []


class _Sensor(Struct, rename="pascal"):
    reading: float | None = None


class _EnvironmentMetrics(Struct, rename="pascal"):
    power_watts: _Sensor | None = None


async def chassis_watts(read: Reader, system: str) -> float | None:
    """Returns the reading of the first of the system's chassis that has one, or None."""
    for link in (await read(system, _System)).links.chassis:
        chassis = await read(link.path, _Chassis)
        if chassis.power:
            controls = (await read(chassis.power.path, _Power)).power_control
            if controls and controls[0].power_consumed_watts is not None:
                return controls[0].power_consumed_watts
        if chassis.environment_metrics:
            sensor = (await read(chassis.environment_metrics.path, _EnvironmentMetrics)).power_watts
            if sensor and sensor.reading is not None:
                return sensor.reading
    return None
