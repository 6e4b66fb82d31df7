"""Device selectors. The comparison with the real scheduler covers more of those that can be evaluated."""

import subprocess
import sys

import pytest

from cba_controller.model.devices import Device, Version
from cba_controller.scheduling.cel import evaluate

GPU = Device(
    "d.io",
    "pool",
    "gpu-0",
    (("d.io/model", "A100"), ("d.io/driver", Version("1.10.0-rc.2+b7")), ("pci.io/root", 3)),
    (("d.io/memory", "40Gi"),),
)
MEMORY, VERSION = 'device.capacity["d.io"].memory', 'device.attributes["d.io"].driver'
TEN = "[0, 1, 2, 3, 4, 5, 6, 7, 8, 9]"


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ('device.driver == "d.io" && device.attributes["pci.io"].root == 3', True),
        ('device.attributes["d.io"].model.startsWith("H")', False),
        (f'{MEMORY} == quantity("40960Mi")', True),
        (f'{MEMORY}.isLessThan(quantity("42G"))', False),
        (f"{MEMORY}.add(1).asInteger() == 42949672961", True),
        ('quantity("1500m").isInteger()', False),
        ('quantity("1500m").asApproximateFloat() == 1.5', True),
        (f'{VERSION} == semver("1.10.0-rc.2")', True),
        (f'{VERSION}.isGreaterThan(semver("1.9.9")) && {VERSION}.isLessThan(semver("1.10.0"))', True),
        (f'{VERSION}.isLessThan(semver("1.10.0-rc.10")) && {VERSION}.major() == 1', True),
        ('isSemver("v1")', False),
        ('isSemver("1.0.0-01")', False),
        ('has(device.attributes["other.io"].model)', False),
        pytest.param('device.attributes["d.io"].colour == "red"', None, id="no such attribute"),
        pytest.param('device.attributes["d.io"].model', None, id="not a truth value"),
        pytest.param(f"{MEMORY}.compareTo({VERSION}) > 0", None, id="a quantity and a version"),
        pytest.param('quantity("lots") == quantity("1")', None, id="not a quantity"),
        pytest.param('quantity("1500m").asInteger() == 1', None, id="not an integer"),
        pytest.param('isURL("https://example.com")', None, id="a function that we lack"),
        pytest.param("device.driver ==", None, id="bad syntax"),
        pytest.param("", None, id="empty"),
        pytest.param(f"{TEN}.all(x, " * 9 + "true" + ")" * 9, None, id="a billion steps"),
    ],
)
def test_an_expression_is_true_false_or_in_doubt(expression, result):
    assert evaluate(expression, GPU) is result


def test_the_controller_starts_without_the_library():
    code = "import sys, cba_controller.app.service; print([m for m in sys.modules if 'cel' in m.split('_')])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
