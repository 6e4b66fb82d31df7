"""Real helm against the real API server, with the rendered containers run as processes."""

import asyncio
import json
import re

import pytest

from cba_sandbox import pods, workloads
from cba_sandbox.api import SandboxApiError
from cba_sandbox.node import is_ready
from cba_sandbox.processes import free_ports
from cba_sandbox.rack import NAMESPACE
from cba_sandbox.sample_rack import CONTROL_PLANE_ROLE, no_schedule_taints
from tests.support import chart
from tests.support.sandbox_controller import events
from tests.support.sandbox_waiting import eventually

AGENTS = ("metrics-agent", "poweroff-agent", "wol-relay")
CONTROL_PLANE = {
    "managed": False,
    "labels": {CONTROL_PLANE_ROLE: ""},
    "taints": no_schedule_taints(CONTROL_PLANE_ROLE),
}


async def stored_state(api):
    return json.loads((await api.get("ConfigMap", f"{chart.NAME}-state", NAMESPACE))["data"]["state.json"])


async def test_from_install_to_uninstall_and_back(rack, api, release):
    await asyncio.gather(rack.add("leader", managed=False), rack.add("standby"))
    notes = await release.apply({"dryRun": False, "config": {"minNodes": None, "verifyWake": None}}, "--wait")
    assert "LIVE" in notes
    assert rack.running(chart.NAME, NAMESPACE) == ["leader", "standby"]
    controller = await release.start("controller", "leader")
    await controller.pass_probes()

    # The standby keeps no node on. A first power-off is followed by a test wake.
    await eventually(lambda: rack.did("off") == ["standby", "standby"] and rack.off() == {"standby"})
    assert rack.running(chart.NAME, NAMESPACE) == ["leader", "leader"]

    await api.create(workloads.deployment("big", 2, cpu="5"))
    await eventually(lambda: rack.running("big") == ["leader", "standby"])
    await api.delete("Deployment", "big")
    await eventually(lambda: rack.off() == {"standby"})

    await rack.add("old", managed=False)
    await eventually(lambda: release.pods("poweroff-agent", "old"))
    await api.patch("Node", "old", {"metadata": {"annotations": {"k8s.node.terminator.reboot": "true"}}})
    await eventually(lambda: events(api, "Replaced"))
    assert rack.did("reboot") == ["old"]

    uninstalling = asyncio.create_task(release.helm("uninstall", "cba", "--timeout=90s"))
    hook = await release.start("release")
    assert await asyncio.to_thread(hook.process.wait, 80) == 0, hook.output()
    assert not uninstalling.done()
    (pod,) = release.pods("release")
    await api.patch(
        "Pod", pod["metadata"]["name"], {"metadata": {"annotations": {pods.RUN_SECONDS: "0"}}}, NAMESPACE
    )
    controller.process.terminate()
    assert await asyncio.to_thread(controller.process.wait, 30) == 0
    await uninstalling
    assert rack.in_service() == {"leader", "standby", "old"}
    assert not re.search(r"(?i)forbidden|RBAC permission|\b403\b", controller.output() + hook.output())
    for kind in ("Deployment", "DaemonSet", "Job", "Service", "NetworkPolicy"):
        assert await api.list(kind, NAMESPACE) == []
    assert not await api.find("ClusterRoleBinding", f"{chart.NAME}:{NAMESPACE}")

    before = await stored_state(api)
    assert before.pop("released")
    await release.apply()
    assert await stored_state(api) == before


async def test_an_upgrade_keeps_a_release_and_does_not_wait_for_sleepers(rack, api, release):
    sleepers = ("a", "b", "c")
    await asyncio.gather(rack.add("control", **CONTROL_PLANE), rack.add_many(*sleepers))
    await release.apply({"nodeSelector": {CONTROL_PLANE_ROLE: ""}}, "--wait")
    state = {"state.json": json.dumps({"version": 1, "released": True})}
    metadata = {"name": f"{chart.NAME}-state", "namespace": NAMESPACE}
    await api.create({"kind": "ConfigMap", "metadata": metadata, "data": state})
    for name in sleepers:
        await api.patch("Node", name, {"spec": {"unschedulable": True}})
        rack[name].power_off()
    await eventually(lambda: not any(is_ready(rack.node(name)) for name in sleepers))

    await release.apply({"image": {"tag": "next"}}, "--wait")

    for agent in AGENTS:
        (pod,) = await eventually(lambda agent=agent: release.pods(agent, "control"))
        assert pod["spec"]["containers"][0]["image"].endswith(":next")
    assert await release.token() is None
    assert (await stored_state(api))["released"]


async def test_every_container_passes_its_probes_on_a_host_with_no_socket(rack, api, release):
    await rack.add("control", agents="none", **CONTROL_PLANE)
    secret = {"kind": "Secret", "metadata": {"name": "mine", "namespace": NAMESPACE}}
    await api.create(secret | {"stringData": {"key": "open-sesame"}})
    loopback = [{"name": "CBA_HOST", "value": "127.0.0.1"}]
    sections = zip(("metricsDaemonset", "shutdownDaemonset", "wolAgent"), free_ports(3), strict=True)
    values = {section: {"port": port, "extraEnv": loopback} for section, port in sections}
    notes = await release.apply(values | {"agentToken": {"existingSecret": "mine", "key": "key"}})
    assert "DRY RUN" in notes
    assert "make image" in notes
    assert await release.token() is None

    containers = [await release.start(component) for component in ("controller", *AGENTS)]
    await asyncio.gather(*(container.pass_probes() for container in containers))

    *_, power_off, relay = containers
    assert "no socket" in (await power_off.request("GET", "/healthz"))[1]
    assert (await relay.request("POST", "/wake"))[0] == 401
    assert (await relay.request("POST", "/wake", headers={"Authorization": "Bearer open-sesame"}))[0] == 400


async def test_only_the_two_agents_on_the_hosts_network_fail_restricted_pod_security(api):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    await api.apply({"kind": "Namespace", "metadata": {"name": "restricted", "labels": labels}})

    def create(name):
        metadata = {"name": name, "namespace": "restricted"}
        return api.create({"kind": "Pod", "metadata": metadata, "spec": templates[name]["spec"]})

    templates = chart.render({"secretMounts": ["bmc"]}).pods
    for name in ("controller", "metrics-agent", "release"):
        await create(name)
    for name, causes in {"wol-relay": [], "poweroff-agent": ["restricted volume types"]}.items():
        with pytest.raises(SandboxApiError, match="violates PodSecurity") as refusal:
            await create(name)
        found = re.findall(r"(?:: |, )(\w[\w ]*) \(", str(refusal.value))
        assert found == ["host namespaces", "hostPort", *causes]
