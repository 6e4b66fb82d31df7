"""Answers that come from another machine or boot, and nodes that seem to have one card."""

import pytest

from cba_controller.model import HostState
from cba_metrics_agent import app as metrics
from cba_poweroff_agent import app as poweroff
from cba_wol_agent import app as relay
from tests.agents.rig import MAC as REAL_MAC
from tests.agents.rig import StandInHost, write
from tests.support.builders import a_sleeper
from tests.support.power_bench import MAC, MAC_KEY, OTHER_MAC, a_report


async def answering_for_n1(bench, name, boot):
    """Runs real agents with that name and boot at the address of n1."""
    host = StandInHost(bench.directory)
    write(host.proc / "sys/kernel/random/boot_id", boot)
    write(host.proc / "loadavg", "0.1 0.1 0.1 1/100 1")
    bench.node(annotations={MAC_KEY: OTHER_MAC})
    own = {"node_name": name, **host.roots}
    await bench.run("metrics", "n1", metrics.create_app(metrics.Settings(**own)))
    await bench.run("wol", "n1", relay.create_app(relay.Settings(no_auth=True, **own)))
    settings = poweroff.Settings(no_auth=True, socket_path=host.socket, **own)
    await bench.run("poweroff", "n1", poweroff.create_app(settings))
    return await bench.manager(wolAgent={"enabled": True}, wolBroadcastAddr="127.255.255.255")


@pytest.mark.parametrize(
    ("name", "boot", "words", "is_n1"),
    [
        ("n1", "n1-boot-1", "", True),
        (None, "n1-boot-1", "", True),
        ("n2", "n2-boot-1", "n2 answers at the address", False),
        (None, "n2-boot-1", "another boot", True),
        ("n1", "n1-boot-2", "another boot", True),
    ],
)
async def test_only_the_node_itself_is_believed(bench, name, boot, words, is_n1):
    manager = await answering_for_n1(bench, name, boot)

    power = await bench.wiring(manager)

    assert power.macs == ((OTHER_MAC,) if words else (REAL_MAC,))
    assert (MAC_KEY in power.learned) == (not words)
    assert words in power.cannot_stop
    assert ((await manager.read_loads())[0]["n1"] is not None) == is_n1
    assert ("n1" in power.relays) == is_n1


@pytest.mark.parametrize(("name", "state"), [("n2", HostState.SILENT), ("n1", HostState.CANNOT_TELL)])
async def test_another_machine_is_no_sign_of_life_but_another_boot_is(bench, name, state):
    manager = await answering_for_n1(bench, name, "other")

    assert await manager.host_state(bench.nodes["n1"]) is state


async def test_twins_are_reported_and_stay_on_until_one_is_corrected(bench):
    bench.node()
    bench.node("n2", a_sleeper, annotations={MAC_KEY: MAC})
    await bench.agent("poweroff", "n1", {"/mac": a_report()})
    manager = await bench.manager(wolBroadcastAddr="127.0.0.1")

    assert f"{MAC} was also discovered on n2" in (await bench.wiring(manager)).cannot_stop
    sleeper = manager.wiring(bench.nodes)["n2"]
    assert ("also discovered on n1" in sleeper.problems[0], sleeper.cannot_wake) == (True, "")

    bench.node("n2", a_sleeper, annotations={MAC_KEY: OTHER_MAC})
    assert {name: (each.problems, each.macs) for name, each in manager.wiring(bench.nodes).items()} == {
        "n1": ((), (MAC,)),
        "n2": ((), (OTHER_MAC,)),
    }
    assert not manager.wiring(bench.nodes)["n1"].cannot_stop
