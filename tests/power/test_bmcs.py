"""Redfish against sushy-tools, and IPMI against ipmi_sim and pyghmi."""

import asyncio
import os
import shutil
import time

import pytest

from cba_controller.power.credentials import HOLD_OFF, Logins
from cba_controller.power.driver import Denied, Refused
from cba_sandbox.processes import free_ports
from tests.support.builders import a_sleeper
from tests.support.power_bench import a_report, soon
from tests.support.power_emulators import PASSWORD, IpmiSim, Pyghmi, Sushy
from tests.support.power_network import OPEN_SESSION, RAKP_1, RAKP_3, SET_PRIVILEGE, lossy_link
from tests.support.programs import needs

IPMI_SIM = pytest.param(IpmiSim, marks=needs("ipmitool", "ipmi_sim"))
EVERY_BMC = pytest.mark.parametrize(
    "bmc", [Sushy, IPMI_SIM, pytest.param(Pyghmi, marks=needs("ipmitool"))], indirect=True
)
REDFISH = pytest.mark.parametrize("bmc", [Sushy], indirect=True)
IPMI = pytest.mark.parametrize("bmc", [IPMI_SIM], indirect=True)


@pytest.fixture(scope="module")
def running(request):
    started = {}

    def start(kind, directory):
        if kind not in started:
            started[kind] = kind(directory).__enter__()
            request.addfinalizer(started[kind].__exit__)
        return started[kind]

    return start


@pytest.fixture
def bmc(request, running, tmp_path):
    emulator = running(request.param, tmp_path / "bmc")
    emulator.reset()
    return emulator


def both(way, **profile):
    return {"powerOff": way, "powerOn": way} | profile


@EVERY_BMC
async def test_a_machine_goes_off_and_on_and_each_order_can_be_repeated(bench, bmc):
    node = bench.node()
    manager = await bench.manager(
        shutdownMode="disabled", powerOnMode="disabled", powerProfiles=[both(bmc.way, name="servers")]
    )
    assert "not been tested" in manager.wiring(bench.nodes)["n1"].cannot_stop
    capabilities = await bench.wiring(manager)
    assert (
        capabilities.cannot_stop,
        capabilities.cannot_wake,
        capabilities.relays,
        capabilities.max_sends,
    ) == ("", "", None, 3)
    for _ in range(2):
        await manager.power_off(node, soon())
        assert await manager.is_on(node) is False
    for _ in range(2):
        await manager.power_on(node)
        assert await manager.is_on(node) is True
    assert bmc.orders == ["soft", "on"]


@EVERY_BMC
async def test_a_bmc_that_says_yes_and_does_nothing_is_cut_only_by_opt_in(bench, bmc):
    bmc.stop_obeying()
    node = bench.node()
    manager = await bench.profile(**both(bmc.way))
    await manager.power_off(node, soon())
    assert await manager.is_on(node) is True
    with pytest.raises(Refused, match="hardOff"):
        await manager.power_off(node, soon(), hard=True)
    manager = await bench.profile(powerOn=bmc.way, hardOff=True)
    assert manager.wiring(bench.nodes)["n1"].hard_off
    await manager.power_off(node, soon(), hard=True)
    assert bmc.orders == ["soft", "cut"]


@EVERY_BMC
async def test_a_wrong_password_is_held_off_until_its_file_changes(bench, bmc):
    bmc.password_file.write_text("wrong-password")
    node = bench.node()
    manager = await bench.profile(**both(bmc.way))
    problem = (await manager.inspect(node)).cannot_stop
    assert "refuses the login of admin" in problem
    assert "wrong-password" not in problem
    with pytest.raises(Denied, match="not tried for 10 minutes"):
        await manager.power_on(node)
    bmc.password_file.write_text(f"\ufeff{PASSWORD}\r\n")
    assert (await manager.inspect(node)).cannot_stop == ""


@pytest.mark.parametrize("bmc", [Sushy, IPMI_SIM], indirect=True)
async def test_an_unknown_user_is_denied(bench, bmc):
    manager = await bench.profile(powerOn=bmc.way | {"username": "nobody"})
    with pytest.raises(Denied):
        await manager.power_on(bench.node())


@REDFISH
async def test_all_the_callers_of_a_bmc_cost_one_bad_login(bench, bmc):
    bmc.password_file.write_text("wrong-password")
    before, node = bmc.failed_logins(), bench.node()
    manager = await bench.profile(**both(bmc.way))
    calls = [
        manager.power_on(node),
        manager.is_on(node),
        manager.power_off(node, soon()),
        manager.is_on(node),
    ]
    assert {type(error) for error in await asyncio.gather(*calls, return_exceptions=True)} == {Denied}
    await manager.inspect(node)
    assert bmc.failed_logins() - before == 1


async def test_the_hold_off_ends_and_grows():
    now, tries = 0, []
    logins = Logins(lambda: now)
    for now in range(0, 8 * HOLD_OFF.first, HOLD_OFF.first // 2):
        with pytest.raises(Denied):  # noqa: PT012
            async with logins.attempt("bmc", "wrong"):
                tries.append(now / HOLD_OFF.first)
                raise Denied("no")
    assert tries == [0, 1, 3, 7]


@pytest.mark.parametrize("bmc", [Sushy, IPMI_SIM], indirect=True)
async def test_an_unreachable_bmc_is_no_wrong_password_and_holds_up_no_other(bench, bmc):
    addresses = {"n1": f"127.0.0.1:{free_ports(1)[0]}"}
    dead, alive = bench.node("n1", a_sleeper), bench.node("n2")
    manager = await bench.profile(**both(bmc.way | {"addresses": addresses}))
    waking = asyncio.create_task(manager.power_on(dead))
    assert (await manager.inspect(alive)).cannot_stop == ""
    with pytest.raises(Refused, match=addresses["n1"]) as raised:
        await waking
    assert not isinstance(raised.value, Denied)


@REDFISH
async def test_a_bmc_that_reports_a_running_node_as_off_is_another_machines(bench, bmc):
    bmc.set_power(False)
    await bench.agent("poweroff", bench.node().name, {"/mac": a_report()})
    capabilities = await bench.wiring(await bench.profile(powerOn=bmc.way))
    assert "off while it runs" in capabilities.cannot_stop


@REDFISH
@pytest.mark.parametrize(
    ("tls", "problem"),
    [
        pytest.param(lambda bmc: {}, "not trusted", id="verified by default"),
        pytest.param(lambda bmc: {"caFile": str(bmc.certificates.authority)}, "", id="CA"),
        pytest.param(lambda bmc: {"caFile": "/no/ca"}, "/no/ca cannot be read", id="missing CA"),
        pytest.param(lambda bmc: {"fingerprint": "AB:" * 31 + "AB"}, "not the pinned one", id="wrong pin"),
        pytest.param(
            lambda bmc: {"fingerprints": {"n1": f"sha256 Fingerprint={bmc.fingerprint}"}}, "", id="pin"
        ),
        pytest.param(
            lambda bmc: {"fingerprints": {"n2": bmc.fingerprint}}, "not trusted", id="another's pin"
        ),
        pytest.param(lambda bmc: {"insecure": True}, "", id="opt-out"),
    ],
)
async def test_the_login_goes_only_to_a_trusted_certificate(bench, bmc, tls, problem):
    before = bmc.log.read_text().count("/redfish")
    manager = await bench.profile(powerOff=bmc.way | {"tls": tls(bmc)})
    cannot_stop = (await manager.inspect(bench.node())).cannot_stop
    assert problem in cannot_stop if problem else not cannot_stop
    assert (bmc.log.read_text().count("/redfish") == before) is bool(problem)


@IPMI
async def test_the_password_stays_out_of_the_process_list(bench, bmc, monkeypatch):
    spy = bench.file(
        "ipmitool", f'#!/bin/sh\necho "$@" >> "$0.calls"\nexec {shutil.which("ipmitool")} "$@"\n'
    )
    spy.chmod(0o755)
    monkeypatch.setenv("PATH", str(bench.directory), prepend=os.pathsep)
    monkeypatch.setenv("IPMITOOL_PASSWORD", "would-win-if-inherited")
    assert await (await bench.profile(powerOn=bmc.way)).is_on(bench.node())
    calls = spy.with_suffix(".calls").read_text()
    assert "chassis power status" in calls
    assert PASSWORD not in calls


@IPMI
async def test_a_network_drop_at_any_step_of_the_login_is_no_wrong_password(bench, bmc):
    async def outlast_a_drop(step):
        async with lossy_link(bmc.port, cut_at=step) as link:
            manager = await bench.profile(powerOn=bmc.way | {"address": link.address})
            with pytest.raises(Refused, match="opens no IPMI session") as raised:
                await manager.power_on(node)
            assert not isinstance(raised.value, Denied)
            link.cut_at = None
            await manager.power_on(node)

    node = bench.node()
    bmc.set_power(False)
    await asyncio.gather(*map(outlast_a_drop, (RAKP_1, RAKP_3, SET_PRIVILEGE)))
    assert "on" in bmc.orders


@IPMI
@pytest.mark.parametrize("step", [OPEN_SESSION, RAKP_1])
async def test_a_reply_that_comes_too_late_is_no_wrong_password(bench, bmc, step):
    """ipmitool takes it for the answer to its second try, and may then say that the password mismatches."""
    async with lossy_link(bmc.port, late_at=step) as link:
        manager = await bench.profile(powerOn=bmc.way | {"address": link.address})
        (outcome,) = await asyncio.gather(manager.is_on(bench.node()), return_exceptions=True)
        assert not isinstance(outcome, Denied)
        assert await manager.is_on(bench.node()) is True


@IPMI
async def test_a_bmc_that_takes_over_a_second_to_reply_is_used(bench, bmc):
    async with lossy_link(bmc.port, delay=1.1) as link:
        manager = await bench.profile(powerOff=bmc.way | {"address": link.address})
        assert await manager.is_on(bench.node()) is True
        # The deadline is a real power-off's, which leaves no time for a second reading.
        await manager.power_off(bench.node(), time.time() + 20)
    assert bmc.orders == ["soft"]


@IPMI
async def test_a_cipher_suite_that_the_bmc_lacks_is_named(bench, bmc):
    manager = await bench.profile(powerOn=bmc.way | {"cipherSuite": 17})
    with pytest.raises(Refused, match=r"invalid authentication algorithm.*cipherSuite"):
        await manager.is_on(bench.node())
