"""The cluster that one controller hands to another: in mid-drain, with sleepers, holds and a back-off.

Stored names are spelled out, not imported, so that renaming one in the controller fails these tests.
"""

import asyncio
import base64
import gzip
import json

from cba_sandbox import pods, workloads
from cba_sandbox.rack import NAMESPACE
from tests.support.sandbox_waiting import eventually

STATE_CONFIG_MAP = "cluster-bare-autoscaler-state"
STATUS_CONFIG_MAP = "cluster-bare-autoscaler-status"
IDLE_WATTS = 120
CONFIG = {
    "minNodes": 0,
    "maxConcurrentPowerOffs": 4,
    "idleWatts": IDLE_WATTS,
    "bootCooldown": "1h",
    "backoff": {"initial": "1h"},
    "drain": {"timeout": "10m"},
    "shutdownTimeout": "2m",
}
# The state of each node at the handover. `keeper` is unmanaged, and takes the evicted pods.
STATES = {
    "keeper": "on",
    "draining": "draining",
    "sleeper-1": "off",
    "sleeper-2": "off",
    "held-on": "on",
    "held-off": "off",
    "held-drained": "drained",
    "backing-off": "on",
}
ASLEEP = {name for name, state in STATES.items() if state == "off"}
# Such a pod stays Terminating, and so keeps a drain under way, until `let_pods_stop`.
_SLOW_TO_STOP = {"stop_s": 600, "terminationGracePeriodSeconds": 600}


def states_in(status):
    return {node["name"]: node["state"] for node in status.get("nodes", [])}


def node_in(status, name):
    return next(node for node in status["nodes"] if node["name"] == name)


async def published_status(api):
    config_map = await api.find("ConfigMap", STATUS_CONFIG_MAP, NAMESPACE)
    return json.loads(config_map["data"]["status.json"]) if config_map else {}


async def hours_by_day(api):
    """The machine-hours of all days in the ledger."""
    files = (await api.get("ConfigMap", STATUS_CONFIG_MAP, NAMESPACE)).get("binaryData", {})
    ledger = json.loads(gzip.decompress(base64.b64decode(files["ledger.json.gz"]))) if files else {"days": {}}
    return sum(hours for hours, *_ in ledger["days"].values())


async def slots(api):
    config_map = await api.get("ConfigMap", STATE_CONFIG_MAP, NAMESPACE)
    return json.loads(config_map["data"]["state.json"]).get("slots", [])


def terminating(rack, app):
    return [pod for pod in rack.pods(app) if "deletionTimestamp" in pod["metadata"]]


async def let_pods_stop(rack, app):
    # Evicted pods come last: once one has gone, the next may be evicted under our hands.
    for pod in sorted(rack.pods(app), key=lambda pod: "deletionTimestamp" in pod["metadata"]):
        patch = {"metadata": {"annotations": {pods.STOP_SECONDS: "0.5"}}}
        await rack.api.patch("Pod", pod["metadata"]["name"], patch)


async def add_machines(rack):
    """Adds every machine, switched on, and two pods on `draining` whose budget lets one go at a time."""
    apps = {"keeper": ["db", "web"], "draining": ["db"], "backing-off": ["web"]}
    async with asyncio.TaskGroup() as tasks:
        for name in STATES:
            labels = {f"runs-{app}": "true" for app in apps.get(name, [])}
            # A sleeper goes silent, so that its Ready condition changes once and its hours can be foretold.
            linger_s = None if name in ASLEEP else 0.5
            tasks.create_task(rack.add(name, managed=name != "keeper", labels=labels, linger_s=linger_s))
    placement = {"prefer": "draining", "nodeSelector": {"runs-db": "true"}}
    await rack.api.create(workloads.stateful_set("db", 2, **placement, **_SLOW_TO_STOP))
    await rack.api.create(workloads.budget("db", maxUnavailable=1))

    async def budget_allows_one():
        return (await rack.api.get("PodDisruptionBudget", "db"))["status"].get("disruptionsAllowed") == 1

    await eventually(lambda: rack.running("db") == ["draining"] * 2)
    await eventually(budget_allows_one)


async def reach_mid_drain(rack, start_controller, cba):
    """Has a real controller and its `cba` bring the machines into `STATES`. Returns the controller."""
    placement = {"prefer": "backing-off", "nodeSelector": {"runs-web": "true"}}
    await rack.api.create(workloads.deployment("web", **placement, **_SLOW_TO_STOP))
    await asyncio.gather(
        cba("on", "held-on", "draining", "--for", "2h", "--no-wait"),
        cba("off", "held-off", "--no-wait"),
        cba("drain", "held-drained", "--no-wait"),
    )
    await eventually(lambda: rack.running("web") == ["backing-off"])
    controller = await start_controller()

    # A drain that a person calls off earns its node a back-off.
    await eventually(lambda: terminating(rack, "web"))
    await rack.api.patch("Node", "backing-off", {"spec": {"unschedulable": False}})
    await eventually(lambda: controller.says("backing-off", "BackOff"))
    await let_pods_stop(rack, "web")

    async def has_savings():
        status = await controller.status()
        return all(node_in(status, name)["hoursOff"] * 3600 > 1 for name in ASLEEP)

    async def is_published():
        return states_in(await published_status(rack.api)) == STATES

    await eventually(has_savings)
    await cba("auto", "draining", "--no-wait")
    await eventually(lambda: terminating(rack, "db"))
    await eventually(is_published)
    return controller
