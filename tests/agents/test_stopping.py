"""Whether the host is shutting down, as `GET /mac` reports it."""

import asyncio
import socket

import pytest

from tests.agents.rig import AUTH, MAC, OTHER_MAC, write
from tests.support.programs import needs

NO = b"ok interface=eth0 ports=eth0 suspend=yes stopping=no\n"
NEVER = 2**64 - 1


async def stopping(agent):
    return (await (await agent.get("/mac")).json())["stopping"]


def logind(preparing="false", kind="", at=0):
    return {"get-property": f'b {preparing}\n(st) "{kind}" {at}'}


@needs("systemd-socket-activate")
@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        pytest.param({}, False, id="running"),
        pytest.param({"is-system-running": "degraded"}, False, id="a unit has failed"),
        pytest.param({"list-jobs": "7 apt-daily.service start running"}, False, id="another job"),
        pytest.param({"is-system-running": "stopping"}, True, id="stopping"),
        pytest.param(
            {"is-system-running": "starting", "list-jobs": "91 shutdown.target start waiting"},
            True,
            id="queued during the boot",
        ),
        pytest.param(logind("true"), True, id="held by a delay inhibitor"),
        pytest.param(logind(kind="reboot", at=1_800_000_000_000_000), True, id="scheduled"),
        pytest.param(logind(kind="dry-poweroff", at=1_800_000_000_000_000), False, id="only a warning"),
        pytest.param(logind(kind="poweroff", at=NEVER), False, id="called off"),
        pytest.param({"get-property": None}, None, id="logind does not answer"),
        pytest.param({"get-property": None, "is-active": "inactive"}, False, id="no logind"),
        pytest.param({"get-property": None, "is-system-running": "stopping"}, True, id="the bus has stopped"),
        pytest.param({"is-system-running": None}, None, id="systemctl fails"),
        pytest.param({"is-system-running": ""}, None, id="systemctl says nothing"),
        pytest.param({"list-jobs": None}, None, id="the jobs cannot be listed"),
    ],
)
async def test_the_agent_passes_on_what_systemd_and_logind_say(
    poweroff_agent, activated_host, answers, expected
):
    activated_host.systemd_says(answers)
    agent = await poweroff_agent()
    assert await stopping(agent) is expected
    activated_host.card("eth0", MAC, supports="d")
    assert await stopping(agent) is expected


async def test_the_originals_socket_is_never_asked(poweroff_agent, host):
    legacy = host.root / "cba-shutdown.sock"
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(legacy))
        listener.listen()
        listener.setblocking(False)
        assert await stopping(await poweroff_agent(socket_path=legacy)) is None
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("action", ["/shutdown", "/reboot"])
async def test_a_socket_that_closes_after_a_request_means_stopping_in_that_boot(poweroff_agent, host, action):
    agent = await poweroff_agent()
    assert await stopping(agent) is None
    async with host.socket_answering(NO):
        await agent.post(action, headers=AUTH)
        assert await stopping(agent) is False
    assert await stopping(agent) is True
    write(host.proc / "sys/kernel/random/boot_id", "another\n")
    assert await stopping(agent) is None


async def test_a_no_from_before_the_request_is_never_passed_on(poweroff_agent, host):
    asked, accepted = asyncio.Event(), asyncio.Event()

    async def serve(reader, writer):
        reply = b"ok suspend=yes stopping=yes\n" if accepted.is_set() else NO
        if await reader.readline() == b"check\n":
            asked.set()
            await accepted.wait()
        writer.write(reply)
        writer.close()

    agent = await poweroff_agent()
    async with await asyncio.start_unix_server(serve, host.socket):
        early = asyncio.create_task(stopping(agent))
        await asked.wait()
        await agent.post("/shutdown", headers=AUTH)
        late = asyncio.create_task(stopping(agent))
        await agent.get("/healthz")
        accepted.set()
        assert (await early, await late) == (None, True)


async def test_a_request_that_the_host_may_still_be_running_forbids_a_no(poweroff_agent, host):
    agent = await poweroff_agent(socket_timeout=0.5)
    async with host.socket_answering(None):
        await agent.post("/shutdown", headers=AUTH)
    async with host.socket_answering(NO):
        assert await stopping(agent) is None


@pytest.mark.parametrize("asked_before", [False, True])
async def test_it_is_reported_after_the_network_has_gone(poweroff_agent, host, asked_before):
    agent = await poweroff_agent()
    host.card("cni0", OTHER_MAC)
    async with host.socket_answering(NO):
        if asked_before:
            await agent.get("/mac")
        await agent.post("/shutdown", headers=AUTH)
    host.default_route("cni0") if asked_before else host.routes()
    report = await (await agent.get("/mac")).json()
    assert (report["stopping"], report["mac"]) == (True, MAC)
