"""Redfish against scripted replies, for what vendors' BMCs do and sushy-tools does not."""

import pytest
from aiohttp import web

from cba_controller.power.driver import Denied, PowerError, Refused
from cba_controller.power.drivers.redfish_resources import RedfishReply
from tests.support.power_bench import a_report, never, soon
from tests.support.power_emulators import PASSWORD


def a_system(state="On", **reset):
    return {"PowerState": state, "Actions": {"#ComputerSystem.Reset": {"target": "/reset"} | reset}}


async def a_vendors_bmc(bench, replies, path="", **way):
    """For the quirks that the emulator lacks."""
    server = await bench.server({"/redfish/v1/Systems": {"Members": [{"@odata.id": "/system"}]}} | replies)
    login = {"username": "admin", "passwordFile": str(bench.file("password", PASSWORD))}
    way = {"driver": "redfish", "address": server.url + path} | login | way
    return server, await bench.profile(powerOff=way, powerOn=way), bench.node()


@pytest.mark.parametrize(
    ("replies", "words"),
    [
        pytest.param(
            {"/system": a_system(**{"ResetType@Redfish.AllowableValues": ["On", "PushPowerButton"]})},
            "does not offer GracefulShutdown",
            id="no soft off",
        ),
        pytest.param(
            {
                "/system": a_system(**{"@Redfish.ActionInfo": "/info"}),
                "/info": {"Parameters": [{"Name": "ResetType", "AllowableValues": ["On", "ForceOff"]}]},
            },
            "does not offer GracefulShutdown",
            id="listed behind a link",
        ),
        pytest.param(
            {"/redfish/v1/Systems": {"Members": [{"@odata.id": "/a"}, {"@odata.id": "/b"}]}},
            "has 2 systems (/a, /b)",
            id="several systems",
        ),
        pytest.param({"/system": "<html>"}, "does not answer as Redfish", id="a web page"),
        pytest.param({"/system": (500, {"error": {"message": f"bad {PASSWORD}"}})}, "bad ***", id="an echo"),
        pytest.param({"/system": never}, "did not answer", id="silent"),
    ],
)
async def test_a_redfish_bmc_that_cannot_do_it_is_found_before_the_drain(bench, replies, words):
    server, manager, node = await a_vendors_bmc(bench, replies, timeout="500ms" if "did" in words else "20s")
    assert words in (await manager.inspect(node)).cannot_stop
    with pytest.raises(Refused):
        await manager.power_off(node, soon())
    assert not server.seen("/reset")


async def test_a_link_cannot_lead_the_login_to_another_host(bench):
    stranger = await bench.server({})
    replies = {"/blade/2": a_system(target=f"{stranger.url}/reset"), "/reset": (204, "")}
    server, manager, node = await a_vendors_bmc(bench, replies, path="/blade/2")
    await manager.power_off(node, soon())
    assert server.bodies[-1] == b'{"ResetType": "GracefulShutdown"}'
    assert not stranger.requests


@pytest.mark.parametrize("state_after", ["On", "Off"])
async def test_an_error_counts_only_if_the_machine_has_not_got_there(bench, state_after):
    async def reset(_):
        server.replies["/system"] = a_system(state_after)
        details = [{"MessageId": "InvalidOperationForSystemState"}]
        return web.json_response({"error": {"@Message.ExtendedInfo": details}}, status=400)

    server, manager, node = await a_vendors_bmc(bench, {"/system": a_system("Off"), "/reset": reset})
    if state_after == "On":
        await manager.power_on(node)
    else:
        with pytest.raises(PowerError, match="InvalidOperationForSystemState"):
            await manager.power_on(node)
    assert len(server.seen("/reset")) == 1


async def test_two_nodes_with_one_bmc_stay_on(bench):
    replies = {"/system": a_system()}
    server, _, node = await a_vendors_bmc(bench, replies)
    await bench.agent("poweroff", "n1", {"/mac": a_report()})
    way = {"driver": "redfish", "address": server.url, "username": "a", "passwordFile": str(bench.token_file)}
    manager = await bench.profile(powerOn=way)
    assert (await manager.inspect(node)).cannot_stop == ""
    bench.node("n2")
    assert "cannot tell it from n2" in (await manager.inspect(node)).cannot_stop


def redirect(status, location):
    async def reply(_):
        return web.Response(status=status, headers={"Location": location})

    return reply


@pytest.mark.parametrize("status", [301, 302, 307, 308])
async def test_redirects_within_a_bmc_are_followed(bench, status):
    server, manager, node = await a_vendors_bmc(bench, {"/system/": a_system(), "/reset/": (204, "")})
    server.replies |= {
        "/redfish/v1/Systems/": server.replies["/redfish/v1/Systems"],
        "/redfish/v1/Systems": redirect(status, "/redfish/v1/Systems/"),
        "/system": redirect(status, f"{server.url}/system/"),
        "/reset": redirect(status, "reset/"),
    }
    assert (await manager.inspect(node)).cannot_stop == ""
    await manager.power_off(node, soon())
    (request,) = server.seen("/reset/")
    assert (request.method, server.bodies[-1]) == ("POST", b'{"ResetType": "GracefulShutdown"}')
    assert request.headers["Authorization"] == server.requests[0].headers["Authorization"]


async def test_a_reset_that_points_at_its_result_is_accepted_and_not_sent_again(bench):
    server, manager, node = await a_vendors_bmc(
        bench, {"/system": a_system(), "/reset": redirect(303, "/task")}
    )
    await manager.power_off(node, soon())
    assert [request.path for request in server.requests if request.method == "POST"] == ["/reset"]


@pytest.mark.parametrize(
    ("location", "words"),
    [
        pytest.param("{other}/system", "redirects to {other}, where", id="another port"),
        pytest.param("https://127.0.0.1:{port}/", "redirects to https://127.0.0.1", id="another scheme"),
        pytest.param("/system", "redirects more than 5 times", id="a loop"),
        pytest.param("http://127.0.0.1:port/", "no URL", id="nonsense"),
    ],
)
async def test_other_redirects_are_named_and_not_followed(bench, location, words):
    other = await bench.server({})
    server, manager, node = await a_vendors_bmc(bench, {})
    server.replies["/system"] = redirect(308, location.format(other=other.url, port=server.port))
    assert words.format(other=other.url) in (await manager.inspect(node)).cannot_stop
    assert not other.requests


ACCOUNTS = "/redfish/v1/AccountService"


def an_account(role, *privileges, oem_privileges=(), **fields):
    return {
        ACCOUNTS: {"Accounts": {"@odata.id": "/accounts"}},
        "/accounts": {"Members": [{"@odata.id": "/accounts/1"}, {"@odata.id": "/accounts/2"}]},
        "/accounts/1": {"UserName": "guest", "RoleId": "ReadOnly"},
        "/accounts/2": {"UserName": "admin", "RoleId": role} | fields,
        f"{ACCOUNTS}/Roles/{role}": {"AssignedPrivileges": privileges, "OemPrivileges": oem_privileges},
    }


def on_an_ilo(may_reset):
    return {"Hpe": {"Privileges": {"VirtualPowerAndResetPriv": may_reset}}}


@pytest.mark.parametrize(
    ("replies", "lack"),
    [
        pytest.param(an_account("ReadOnly", "Login"), "its role is ReadOnly", id="read-only"),
        pytest.param(an_account("Audit", "Login"), "Audit lacks ConfigureComponents", id="a custom role"),
        pytest.param(
            an_account("Operator", "ConfigureComponents", Oem=on_an_ilo(False)), "VirtualPower", id="iLO"
        ),
        pytest.param(an_account("Operator", "Login", "ConfigureComponents"), "", id="operator"),
        pytest.param(an_account("ReadOnly", Oem=on_an_ilo(True)), "", id="iLO, with that right alone"),
        pytest.param(an_account("Own", "Login", oem_privileges=["Power"]), "", id="a vendor's privilege"),
        pytest.param({ACCOUNTS: (403, "")}, "", id="accounts forbidden"),
        pytest.param({ACCOUNTS: (401, "")}, "", id="accounts unauthorized"),
        pytest.param({ACCOUNTS: never}, "", id="accounts slow"),
    ],
)
async def test_an_account_that_may_only_read_is_found_before_the_drain(bench, replies, lack):
    timeout = "1s" if never in replies.values() else "20s"
    server, manager, node = await a_vendors_bmc(bench, {"/system": a_system()} | replies, timeout=timeout)
    cannot_stop = (await manager.inspect(node)).cannot_stop
    assert lack in cannot_stop if lack else not cannot_stop
    assert {request.method for request in server.requests} == {"GET"}


async def test_a_forbidden_reset_names_the_right_and_works_once_that_is_given(bench):
    server, manager, node = await a_vendors_bmc(bench, {"/system": a_system("Off"), "/reset": (403, "")})
    with pytest.raises(Denied, match="does not let admin switch the power"):
        await manager.power_on(node)
    server.replies["/reset"] = (204, "")
    await manager.power_on(node)
    assert len(server.seen("/reset")) == 2


def test_only_the_values_that_are_asked_for_must_be_sound():
    reply = RedfishReply("the BMC", b'{"Serial": "\xff", "Size": 1e999, "Watts": {"Now": 3, "Peak": null}}')
    assert [reply.find(float, "Watts", key) for key in ("Now", "Peak", "Least")] == [3, None, None]
    assert reply.find(str, "Absent", "Too") is None
    for keys in (("Watts", "Now"), ("Watts", "Now", "Deeper"), ("Absent",)):
        with pytest.raises(Refused, match=f"does not answer as Redfish does .{keys[0]}"):
            reply.need(str, *keys)
