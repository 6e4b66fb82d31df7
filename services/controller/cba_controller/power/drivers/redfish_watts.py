"""Reads a machine's draw from its Redfish chassis, in the older `Power` or the newer `EnvironmentMetrics`."""

from msgspec import Struct

from cba_controller.power.drivers.redfish_resources import Link, Reader


class _PowerControl(Struct, rename="pascal"):
    power_consumed_watts: float | None = None


async def chassis_watts(read: Reader, system: str) -> float | None:
    """Returns the reading of the first of the system's chassis that has one, or None."""
    for link in (await read(system)).find(list[Link], "Links", "Chassis") or ():
        chassis, watts = await read(link.path), None
        if power := chassis.find(Link, "Power"):
            controls = (await read(power.path)).find(list[_PowerControl], "PowerControl")
            watts = controls[0].power_consumed_watts if controls else None
        if watts is None and (metrics := chassis.find(Link, "EnvironmentMetrics")):
            watts = (await read(metrics.path)).find(float, "PowerWatts", "Reading")
        if watts is not None:
            return watts
    return None
