"""`POST /suspend`, and what `GET /mac` says of it, with the real host script."""

import pytest

from cba_poweroff_agent.host_socket import LEGACY_NAME
from tests.agents.rig import AUTH, write

ARM, SUSPEND = "ethtool -s eth0 wol g", "systemctl --check-inhibitors=yes suspend"
COUNT = "power/suspend_stats/success"


async def report(agent):
    return await (await agent.get("/mac")).json()


async def test_the_card_is_armed_before_a_suspend_and_again_after_the_resume(poweroff_agent, activated_host):
    host, agent = activated_host, await poweroff_agent()
    assert (await agent.post("/suspend?resumes=0", headers=AUTH)).status == 200
    assert host.changes() == [ARM, SUSPEND]

    write(host.sys / COUNT, "1\n")
    write(host.root / "cards/eth0.armed", "d\n")
    said = await report(agent)
    assert (said["canSuspend"], said["resumes"], said["stopping"]) == (True, 1, False)
    assert host.changes() == [ARM, SUSPEND, ARM]


@pytest.mark.parametrize("action", ["/suspend", "/shutdown", "/reboot"])
@pytest.mark.parametrize(("resumes", "status"), [("2", 409), ("4", 409), ("-1", 400), ("many", 400)])
async def test_a_request_for_another_count_does_nothing(poweroff_agent, host, action, resumes, status):
    write(host.sys / COUNT, "3\n")
    async with host.socket_answering(b"ok\n") as received:
        response = await (await poweroff_agent()).post(f"{action}?resumes={resumes}", headers=AUTH)
    assert (response.status, received) == (status, [])
    assert "resumes" in (await response.json())["detail"]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda host: write(host.sys / "power/state", "freeze disk\n"), "does not list mem"),
        (lambda host: (host.sys / "power/state").unlink(), "does not list mem"),
        (lambda host: (host.sys / COUNT).unlink(), "keeps no count"),
        (lambda host: host.systemd_says({"call": 's "no"'}), "logind does not allow"),
    ],
)
async def test_a_host_that_cannot_suspend_says_why_and_refuses(poweroff_agent, activated_host, spoil, cause):
    spoil(activated_host)
    agent = await poweroff_agent()
    said = await report(agent)
    assert (said["canSuspend"], said["socketReady"], said["detail"]) == (False, True, "")
    assert cause in said["suspendDetail"]
    assert (await (await agent.post("/suspend", headers=AUTH)).json())["outcome"] == "refused"
    assert activated_host.calls("systemctl") == []


async def test_a_card_that_cannot_be_armed_forbids_it_unless_there_is_another_way_on(
    poweroff_agent, activated_host
):
    activated_host.card("eth0", "aa:bb:cc:00:00:01", stuck=True)
    agent = await poweroff_agent()
    assert (await agent.post("/suspend", headers=AUTH)).status == 503
    assert activated_host.calls("systemctl") == []
    assert (await agent.post("/suspend?wol=false", headers=AUTH)).status == 200
    assert activated_host.calls("systemctl") == [SUSPEND]


@pytest.mark.parametrize(
    "answers",
    [{"get-property": 'b false\nb true\n(st) "" 0'}, {"list-jobs": "71 suspend.target start waiting"}],
)
async def test_a_suspend_that_is_under_way_shows_as_stopping(poweroff_agent, activated_host, answers):
    activated_host.systemd_says(answers)
    assert (await report(await poweroff_agent()))["stopping"] is True


async def test_a_host_that_falls_silent_counts_as_stopping_only_until_it_has_resumed(poweroff_agent, host):
    agent = await poweroff_agent()
    async with host.socket_answering(b"ok\n"):
        await agent.post("/suspend", headers=AUTH)
    assert (await report(agent))["stopping"] is True
    write(host.sys / COUNT, "1\n")
    assert (await report(agent))["stopping"] is None


async def test_the_originals_socket_is_never_connected_to_for_a_suspend(poweroff_agent, host):
    agent = await poweroff_agent(socket_path=host.root / LEGACY_NAME)
    async with host.socket_answering(b"", host.root / LEGACY_NAME) as received:
        said, response = await report(agent), await agent.post("/suspend", headers=AUTH)
    assert (said["canSuspend"], (await response.json())["outcome"], received) == (False, "refused", [])
