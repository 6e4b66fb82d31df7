"""The versions that the agents give, of themselves and of the host's script."""

import pytest

from cba_metrics_agent import app as metrics
from cba_shared import version
from cba_shared.versions import OLD_SCRIPT, VERSION_HEADER
from cba_wol_agent import app as relay
from tests.agents.rig import AUTH, TOKEN

FIELDS = ("scriptVersion", "socketReady", "canWake", "canSuspend", "stopping")


async def test_every_reply_of_every_agent_names_its_version(aiohttp_client, poweroff_agent, host):
    agents = {
        "/load": await aiohttp_client(metrics.create_app(metrics.Settings(**host.roots))),
        "/networks": await aiohttp_client(relay.create_app(relay.Settings(token=TOKEN, **host.roots))),
        "/mac": await poweroff_agent(),
    }
    for route, agent in agents.items():
        replies = [await agent.get(path) for path in (route, "/nothing")]
        assert [(r.status, r.headers[VERSION_HEADER]) for r in replies] == [
            (200, version()),
            (404, version()),
        ]


@pytest.mark.parametrize(
    ("answer", "expected", "detail"),
    [
        (
            "ok interface=eth0 ports=eth0 version=7.1 suspend=yes stopping=no",
            ("7.1", True, True, True, False),
            "",
        ),
        (
            "error cannot wake: no link version=7.1 suspend=yes stopping=yes",
            ("7.1", True, False, True, True),
            "cannot wake: no link",
        ),
        ("ok interface=eth0 ports=eth0 suspend=yes stopping=no", ("0.1.0", True, True, True, False), ""),
        (
            "error cannot wake: no link suspend=yes stopping=no",
            ("0.1.0", True, False, True, False),
            "cannot wake: no link",
        ),
        ("error systemctl is missing", (None, False, None, False, None), "systemctl is missing"),
    ],
)
async def test_the_scripts_answer_gives_its_version(poweroff_agent, host, answer, expected, detail):
    async with host.socket_answering(f"{answer}\n".encode()):
        report = await (await (await poweroff_agent()).get("/mac")).json()
    assert (tuple(report[field] for field in FIELDS), report["detail"]) == (expected, detail)


async def test_the_script_of_0_1_0_is_known_by_its_refusal_to_look(poweroff_agent, host):
    refusal = b"error unknown request: expected check, shutdown, suspend or reboot\n"
    async with host.socket_answering(refusal) as received:
        report = await (await (await poweroff_agent()).get("/mac?arm=false")).json()
    assert (received, *(report[field] for field in FIELDS)) == ([b"look\n"], "0.1.0", True, None, False, None)


async def test_a_script_that_answers_a_bare_ok_may_power_off_and_is_to_be_renewed(poweroff_agent, host):
    agent = await poweroff_agent()
    async with host.socket_answering(b"ok\n"):
        assert (await agent.post("/shutdown", headers=AUTH)).status == 200
        report = await (await agent.get("/mac")).json()
    assert tuple(report[field] for field in FIELDS) == ("unversioned", True, True, False, None)
    assert report["suspendDetail"] == OLD_SCRIPT
