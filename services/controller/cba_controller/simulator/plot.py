"""Plots the machines that were on over time, against the floor."""

import math

from cba_controller.simulator.floor import Curve
from cba_controller.simulator.run import Outcome

_LEFT, _TOP, _WIDTH, _HEIGHT = 48, 64, 880, 260
_ALWAYS_ON, _THIS_CONFIG, _FLOOR = "#e6e8eb", "#f0a23b", "#2b6cb0"


def plot(outcome: Outcome, machines: int) -> str:
    """Returns the plot as a self-contained SVG. `machines` is the size of the cluster."""
    span = max(outcome.machines_on[-1][0], outcome.floor[-1][0], 1)
    units = (("days", 86400), ("hours", 3600), ("minutes", 60))
    unit, seconds = next((entry for entry in units if span >= 3 * entry[1]), ("seconds", 1))

    def x(moment: float) -> float:
        return round(_LEFT + _WIDTH * moment / span, 1)

    def y(count: float) -> float:
        return round(_TOP + _HEIGHT * (1 - count / machines), 1)

    def area(curve: Curve) -> str:
        steps = "".join(f"H{x(moment)}V{y(count)}" for moment, count in curve)
        return f"M{x(0)} {y(0)}{steps}V{y(0)}Z"

    def ticks(most: float) -> range:
        return range(0, int(most) + 1, math.ceil(most / 14))

    summary = outcome.summary
    y_labels = (_text(_LEFT - 8, y(tick) + 4, tick, "end") for tick in ticks(machines))
    x_labels = (_text(x(tick * seconds), _TOP + _HEIGHT + 18, tick) for tick in ticks(span / seconds))
    return f"""\
<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 960 370" role="img">
<title>Machines on over time, against the fewest that could hold the work</title>
<rect width="960" height="370" fill="#fff"/>
<g fill="#333" font-family="sans-serif" font-size="13">
{_legend(0, _ALWAYS_ON, "Always on", summary.always_on_machine_hours)}
{_legend(1, _THIS_CONFIG, "This config", summary.machine_hours)}
{_legend(2, _FLOOR, "Floor", summary.floor_machine_hours)}
<rect x="{_LEFT}" y="{_TOP}" width="{_WIDTH}" height="{_HEIGHT}" fill="{_ALWAYS_ON}"/>
<path d="{area(outcome.machines_on)}" fill="{_THIS_CONFIG}"/>
<path d="{area(outcome.floor)}" fill="{_FLOOR}"/>
{"".join(y_labels)}
{"".join(x_labels)}
{_text(_LEFT + _WIDTH / 2, 362, unit)}
<text transform="translate(14 {_TOP + _HEIGHT / 2}) rotate(-90)" text-anchor="middle">machines</text>
</g>
</svg>
"""


def _legend(place: int, colour: str, label: str, hours: float) -> str:
    left = _LEFT + 290 * place
    swatch = f'<rect x="{left}" y="20" width="14" height="14" fill="{colour}"/>'
    return swatch + _text(left + 20, 32, f"{label}: {hours:.1f} machine-hours", "start")


def _text(x: float, y: float, text: object, anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{text}</text>'
