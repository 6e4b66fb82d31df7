"""The examples in CONTRIBUTING.md, and the boundaries that keep each decision in one place."""

import re
from pathlib import Path

import pytest

from cba_controller.model import Reason, WakeTrigger
from cba_controller.policy.rules import node, table
from cba_controller.policy.rules.rule import Stage
from cba_controller.policy.scale_up import sources
from cba_controller.policy.scale_up.demand import NodeDemand, WakeRequest
from tests.support.builders import HOUR, NOW, a_node, a_sleeper, a_snapshot
from tests.support.planning import decide, offs, wakes

ROOT = Path(__file__).parents[2]
CONTROLLER = ROOT / "services/controller/cba_controller"
GPU = {"pool": "gpu"}


def row_from(heading, *modules):
    """Runs the function under that heading, and returns the table row that follows it."""
    section = (ROOT / "CONTRIBUTING.md").read_text().partition(f"## {heading}")[2]
    function, row = re.findall(r"```python\n(.*?)```", section, re.DOTALL)[:2]
    names = {name: value for module in modules for name, value in vars(module).items()}
    exec(function, names)
    return eval(row, names)


@pytest.fixture
def with_the_rule(monkeypatch):
    monkeypatch.setattr(table, "RULES", (*table.RULES, row_from("Adding a rule", node, table)))
    monkeypatch.setattr(table, "rules_for", table.rules_for.__wrapped__)


def test_a_rule_is_one_function_and_one_row(with_the_rule):
    busy = {"example.com/backup": "nightly"}
    asking = a_node("asking", annotations=busy | {"k8s.node.terminator.reboot": "true"})
    decided = decide(a_snapshot(a_node("a", annotations=busy), asking, a_node("b")))
    assert offs(decided) == ["b"]
    assert decided.nodes["a"].detail == decided.replacements["asking"].detail == "a backup is working on it"


def test_a_source_of_demand_is_one_function_and_one_row(monkeypatch):
    row = row_from("Adding a source of demand", sources)
    monkeypatch.setattr(sources, "SOURCES", (*sources.SOURCES, row))
    sleepers = (a_sleeper(name, labels=GPU) for name in "bc")
    decided = decide(a_snapshot(a_node("a", labels=GPU), *sleepers, a_sleeper("plain")))
    assert (wakes(decided), offs(decided), decided.nodes["a"].reason) == (["b"], [], Reason.MINIMUM)


def test_only_the_transitions_write_the_stored_state():
    assert {path.name for path in CONTROLLER.rglob("*.py") if "codec.encode(" in path.read_text()} == {
        "transitions.py"
    }


def test_each_rule_says_what_it_objects_to():
    checks = {rule.check for rule in table.RULES} | {*table.COULD_GO_ONCE_EMPTY, *table.MAY_LOSE_POWER}
    assert [check.__name__ for check in checks if not check.__doc__] == []


def test_a_new_trigger_gets_every_safety_rule():
    at_last_look = {rule.check.__name__ for rule in table.rules_for.__wrapped__("new", Stage.AT_REST)}
    assert at_last_look >= {
        *("stale_cache", "off_limits", "unmanaged", "control_plane", "runs_leader", "held_on", "backing_off"),
        *("cannot_be_switched", "wakes_in_doubt", "last_relay", "holds_storage", "not_evictable"),
        *("below_minimum", "pods_have_no_place", "could_land_on_sleeper"),
    }


def with_source(monkeypatch, demand):
    monkeypatch.setattr(sources, "SOURCES", (sources.Source(lambda *_: [demand], standing=True),))


def test_a_standing_demand_keeps_machines_on_only_once_it_is_nearly_due(monkeypatch):
    with_source(monkeypatch, NodeDemand(WakeTrigger.MINIMUM, "next week's run", 1, due=NOW + 144 * HOUR))
    early = decide(a_snapshot(a_node()))
    assert (offs(early), offs(decide(a_snapshot(a_node()), at=early.next_deadline))) == (["n1"], [])
    assert NOW + 143 * HOUR < early.next_deadline < NOW + 144 * HOUR


def test_a_standing_request_for_one_machine_keeps_it_on(monkeypatch):
    with_source(monkeypatch, WakeRequest(WakeTrigger.PLUGIN, a_node("a"), "a backup needs it"))
    decided = decide(a_snapshot(a_node("a"), a_node("b")), max_concurrent_power_offs=2)
    assert (offs(decided), decided.nodes["a"].detail) == (["b"], "it is kept on, as a backup needs it")
