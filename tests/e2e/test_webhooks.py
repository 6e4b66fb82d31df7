"""Admission webhooks on Nodes that hang, fail or strip our annotations."""

import asyncio
import base64
import contextlib
import json

import pytest
from aiohttp import web

from cba_sandbox import workloads
from cba_sandbox.api import MERGE, SandboxApiError
from cba_sandbox.processes import free_ports
from tests.support.power_certificates import HomeMadeCa
from tests.support.sandbox_waiting import consistently, eventually
from tests.support.scenes import NO_MINIMUM, phase, with_a_keeper, with_a_relay

CONFIGURATIONS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
OURS = "request.userInfo.username.startsWith('system:serviceaccount:')"


@contextlib.asynccontextmanager
async def webhook(api, authority, answer, **settings):
    """Has the API server call `answer` for each of the controller's changes to a Node. Yields those calls."""
    calls, (port,) = [], free_ports(1)

    async def handle(request):
        review = await request.json()
        response = {"uid": review["request"]["uid"], "allowed": True}
        if review["request"]["dryRun"]:
            response |= {"allowed": False, "status": {"message": "in force"}}
        else:
            calls.append(review["request"])
            response |= await answer(review["request"]["object"])
        return web.json_response({**review, "response": response})

    async def is_in_force(wanted):
        try:
            patch = {"metadata": {"labels": {"probe": ""}}}
            await api.request("PATCH", "/api/v1/nodes/a", patch, MERGE, dryRun="All")
        except SandboxApiError:
            return wanted
        return not wanted

    application = web.Application()
    application.router.add_post("/", handle)
    runner = web.AppRunner(application, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, ssl_context=authority.server_context()).start()
    hook = {
        "name": "nodes.example.com",
        "clientConfig": {
            "url": f"https://127.0.0.1:{port}/",
            "caBundle": base64.b64encode(authority.file.read_bytes()).decode(),
        },
        "rules": [
            {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["nodes"]}
        ],
        "matchConditions": [{"name": "ours", "expression": f"request.dryRun || {OURS}"}],
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
    }
    await api.request("POST", CONFIGURATIONS, {"metadata": {"name": "nodes"}, "webhooks": [hook | settings]})
    try:
        await eventually(lambda: is_in_force(True))
        yield calls
    finally:
        await api.request("DELETE", f"{CONFIGURATIONS}/nodes")
        await eventually(lambda: is_in_force(False))
        await runner.cleanup()


@pytest.fixture
def authority(tmp_path):
    return HomeMadeCa(tmp_path)


async def hang(node):
    await asyncio.sleep(60)


@pytest.fixture
async def controller_of_a_sleeper(rack, start_controller):
    await with_a_relay(rack, "a")
    controller = await start_controller(NO_MINIMUM)
    await eventually(lambda: phase(rack, "a") == "off")
    return controller


async def test_a_wake_comes_late_behind_a_webhook_that_hangs(rack, api, authority, controller_of_a_sleeper):
    async with webhook(api, authority, hang, failurePolicy="Ignore", timeoutSeconds=11):
        await api.create(workloads.pod("web"))
        await eventually(lambda: rack.did("power-on") == ["a"])


async def test_a_webhook_that_fails_closed_is_named_with_the_way_out(api, authority, controller_of_a_sleeper):
    async with webhook(api, authority, hang, failurePolicy="Fail", timeoutSeconds=1):
        await api.create(workloads.pod("web"))
        await eventually(
            lambda: controller_of_a_sleeper.says("a", "BackOff", "nodes.example.com", "cba rescue a")
        )


async def test_a_node_whose_annotations_are_stripped_is_uncordoned_and_left_alone(
    rack, api, authority, start_controller
):
    async def strip(node):
        annotations = node["metadata"].get("annotations", {})
        kept = {key: value for key, value in annotations.items() if not key.startswith("cba.dev/")}
        patch = [{"op": "add", "path": "/metadata/annotations", "value": kept}]
        return {"patchType": "JSONPatch", "patch": base64.b64encode(json.dumps(patch).encode()).decode()}

    await with_a_keeper(rack, "a")
    async with webhook(api, authority, strip) as calls:
        controller = await start_controller(NO_MINIMUM)
        await eventually(lambda: controller.says("a", "BackOff", "does not keep cba.dev/", "webhook"))
        await eventually(lambda: not rack.cordoned())
        await consistently(lambda: len(calls) < 10 and not rack.did("off"), seconds=4)
        await controller.stop()
