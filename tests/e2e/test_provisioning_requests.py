"""The test plays Kueue's part: it makes a request, waits for its conditions, and then starts the Job."""

import pytest

from cba_controller.kube.rbac import POLICY_RULES
from cba_sandbox import workloads
from cba_sandbox.rights import least_rights_token
from tests.support.provisioning import (
    CONSUMES,
    a_pod_template,
    a_request,
    conditions_of,
    provisioning_api,
    reaches,
)
from tests.support.sandbox_waiting import consistently, eventually
from tests.support.scenes import NO_MINIMUM

WORKER = {"cpu": "5"}
"""A machine has room for one."""


@pytest.fixture
async def queue(rack, api):
    await rack.add("control", managed=False, taints=[{"key": "control", "effect": "NoSchedule"}])
    await rack.add("a", off_since="true")
    await rack.add_many("b", "c", off_since="true", boot_s=3)
    await api.create(a_pod_template("worker", **WORKER))
    async with provisioning_api(api):
        yield


async def test_a_gang_gets_all_its_machines_or_none_and_keeps_them(queue, rack, api, start_controller):
    controller = await start_controller({"maxConcurrentPowerOffs": 3, **NO_MINIMUM})
    await api.create(a_request("too-large", {"worker": 4}))
    await reaches(api, "too-large", "Provisioned", "False/CapacityIsNotFound")
    assert rack.network.packets == []

    await api.create(a_request("gang", {"worker": 2}))
    await reaches(api, "gang", "Provisioned", "False/MachinesAreWaking")
    await reaches(api, "gang", "Provisioned", "True/CapacityIsProvisioned")
    assert rack.off() == {"c"}
    await controller.restart()
    for name in "ab":
        await eventually(lambda: controller.says(name, "PodHasNoPlace", "ProvisioningRequest default/gang"))  # noqa: B023

    await api.create(workloads.job("train", 2, annotations={CONSUMES: "gang"}, **WORKER))
    await reaches(api, "gang", "BookingExpired", "True/CapacityBookingConsumed")
    await eventually(lambda: rack.running("train") == ["a", "b"])
    assert (await conditions_of(api, "gang"))["Accepted"] == "True/Accepted"
    assert (rack.did("off"), rack.off()) == ([], {"c"})


async def test_machines_go_back_to_sleep_when_no_pods_come(queue, rack, api, start_controller):
    await start_controller({"provisioningRequests": {"bookingTime": "3s"}, **NO_MINIMUM})
    await api.create(a_request("gang", {"worker": 1}))
    await reaches(api, "gang", "BookingExpired", "True/CapacityReservationTimeExpired")
    await eventually(lambda: rack.did("off") == ["a"])


async def test_a_dry_run_only_says_what_it_would_do(queue, rack, api, start_controller):
    made = await api.create(a_request("gang", {"worker": 1}))
    controller = await start_controller(
        {"dryRun": True, **NO_MINIMUM}, token=await least_rights_token(api, dry_run=True)
    )
    await eventually(lambda: controller.logs("would wake", "default/gang") and controller.logs("would set"))
    await consistently(lambda: len(controller.logs("would set")) == 1, 1)
    assert await api.get("ProvisioningRequest", "gang") == made
    assert rack.network.packets == []


@pytest.mark.parametrize(
    "lacking",
    [
        pytest.param(
            ("provisioningrequests", "podtemplates", "resource", "deviceclasses", "csi"),
            id="a role without the add-ons",
        ),
        pytest.param(("provisioningrequests/status",), id="it may only read"),
    ],
)
async def test_without_the_rights_it_works_as_before(
    queue, rack, api, start_controller, monkeypatch, lacking
):
    rights = [rule for rule in POLICY_RULES if not rule.resource.startswith(lacking)]
    monkeypatch.setattr("cba_sandbox.rights.needed_rules", lambda dry_run: rights)
    await api.create(a_request("gang", {"worker": 3}))
    controller = await start_controller(NO_MINIMUM, token=await least_rights_token(api))
    await api.create(workloads.job("short", run_s=1))
    await eventually(lambda: rack.did("off") == ["a"])
    assert rack.off() == {"a", "b", "c"}
    assert await conditions_of(api, "gang") == {}
    assert len(controller.logs("RBAC permissions are missing", "provisioningrequests")) == 1
    assert len(controller.logs("provisioningrequests")) == (2 if len(lacking) == 1 else 1)
