"""What docs/plugins.md lets a plug-in use is there, and was there in the last release."""

import re
import subprocess
import sys

import pytest

from cba_controller import model
from cba_sandbox.processes import environment
from tests.compatibility.release import REPOSITORY
from tests.support.power_examples import examples

PAGE = (REPOSITORY / "docs/plugins.md").read_text().partition("## What a strategy may read")[2]
FIELDS = {
    kind: re.findall(r"`(\w+)", fields)
    for kind, fields in re.findall(r"^\| `(\w+)` \| (.*?) \|", PAGE, re.MULTILINE)
}


def test_each_field_that_the_page_lists_exists_now_and_in_the_last_release(last_release):
    assert {"Node", "Snapshot", "Pod", "Load"} <= FIELDS.keys()
    assert [
        (kind, field) for kind in FIELDS for field in FIELDS[kind] if not hasattr(getattr(model, kind), field)
    ] == []
    uses = "; ".join(f"model.{kind}.{field}" for kind in FIELDS for field in FIELDS[kind])
    env = environment({"PYTHONPATH": last_release.python_path})
    subprocess.run(
        [sys.executable, "-P", "-c", f"from cba_controller import model; {uses}"], env=env, check=True
    )


def test_the_drivers_interface_is_that_of_the_last_release(last_release):
    def names(path):
        return set(
            re.findall(r"^(?:class |    (?:async )?def |    )(\w+)(?=[(:])", path.read_text(), re.MULTILINE)
        )

    for file in ("services/controller/cba_controller/power/driver.py", "shared/cba_shared/models.py"):
        assert names(last_release.directory / file) <= names(REPOSITORY / file)


@pytest.mark.parametrize("language", ["python", "toml", "yaml"])
def test_the_released_plugin_examples_are_still_in_the_docs(last_release, language):
    """Other tests run the examples of today's page, and so they run the released ones."""
    released = examples(last_release.directory / "docs/plugins.md", language)
    assert released
    assert examples("plugins.md", language)[: len(released)] == released
