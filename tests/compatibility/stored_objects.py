"""Saves what a controller has stored in the cluster as samples, and puts those into another cluster."""

import json
import re
import time
from datetime import datetime, timedelta

from cba_sandbox.api import STRATEGIC, path_of
from cba_sandbox.rack import NAMESPACE
from tests.compatibility.scenario import ASLEEP, STATE_CONFIG_MAP, STATUS_CONFIG_MAP, terminating
from tests.support.sandbox_waiting import eventually

_NODE_LEASES = "kube-node-lease"
_UNIX_SECONDS = re.compile(r"(?<![\w.-])\d{10}(?![\w-])")
_RFC_3339_SECONDS = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d")
_DAY_S = 86400
_CONTENT = ("data", "binaryData")


def _identities(rack):
    """The values that differ from one sandbox to the next."""
    identities = {"broadcast": rack.network.broadcast()}
    for name, machine in sorted(rack.machines.items()):
        identities |= {f"{name} MAC": machine.mac, f"{name} boot": machine.kubelet.boot_id}
    return identities


def _metadata(item):
    return {key: item["metadata"].get(key, {}) for key in ("labels", "annotations")}


async def save(rack, samples):
    """Writes the samples: the Nodes, both ConfigMaps, and when and on which machines they were taken."""
    nodes, config_maps = {}, {}
    for node in await rack.api.list("Node"):
        name = node["metadata"]["name"]
        nodes[name] = {"node": {"metadata": _metadata(node), "spec": node["spec"]}}
        if name in ASLEEP:
            lease = await rack.api.get("Lease", name, _NODE_LEASES)
            ready = next(entry for entry in node["status"]["conditions"] if entry["type"] == "Ready")
            nodes[name] |= {"ready": ready, "lastHeartbeat": lease["spec"]["renewTime"]}
    for name in (STATE_CONFIG_MAP, STATUS_CONFIG_MAP):
        config_map = await rack.api.get("ConfigMap", name, NAMESPACE)
        config_maps[name] = {
            "metadata": _metadata(config_map),
            **{k: config_map[k] for k in _CONTENT if k in config_map},
        }
    origin = {"takenAt": int(time.time()), "identities": _identities(rack)}
    for name, sample in {"nodes": nodes, "config_maps": config_maps, "origin": origin}.items():
        (samples / f"{name}.json").write_text(json.dumps(sample, indent=1) + "\n")


def _load(samples, name, rack, taken_at):
    """Reads a sample as if it had been taken on this rack at `taken_at`.

    It swaps text and decodes nothing first, so the stored formats stay as the release wrote them.
    """
    origin = json.loads((samples / "origin.json").read_text())
    shift = taken_at - origin["takenAt"]

    def shift_number(match):
        is_time = abs(int(match[0]) - origin["takenAt"]) < _DAY_S
        return str(int(match[0]) + shift) if is_time else match[0]

    def shift_date(match):
        return (datetime.fromisoformat(match[0]) + timedelta(seconds=shift)).isoformat()

    text = (samples / f"{name}.json").read_text()
    text = _RFC_3339_SECONDS.sub(shift_date, _UNIX_SECONDS.sub(shift_number, text))
    swaps = {origin["identities"][key]: value for key, value in _identities(rack).items()}
    return json.loads(re.sub("|".join(map(re.escape, swaps)), lambda match: swaps[match[0]], text))


async def restore(rack, samples, *, age_s):
    """Puts the scenario's machines into the state of the samples, as if those were `age_s` old."""
    api, taken_at = rack.api, int(time.time()) - age_s
    for name in ASLEEP:
        rack[name].pull_plug()
    for name, sample in _load(samples, "nodes", rack, taken_at).items():
        await api.patch("Node", name, sample["node"])
        if name in ASLEEP:
            status = {"status": {"conditions": [sample["ready"]]}}
            await api.patch("Node", f"{name}/status", status, content_type=STRATEGIC)
            await api.patch("Lease", name, {"spec": {"renewTime": sample["lastHeartbeat"]}}, _NODE_LEASES)
    for name, sample in _load(samples, "config_maps", rack, taken_at).items():
        metadata = sample["metadata"] | {"name": name, "namespace": NAMESPACE}
        await api.create(sample | {"kind": "ConfigMap", "metadata": metadata})
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "db-0"}}
    await api.request("POST", path_of("Pod", "db-0/eviction", "default"), eviction)
    await eventually(lambda: terminating(rack, "db"))
