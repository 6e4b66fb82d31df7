"""The real controller, with a config that makes it quick and with what tests ask of it."""

import json

from prometheus_client.parser import text_string_to_metric_families

from cba_sandbox.controller import Controller, merged

FAST_CONFIG = {
    # Its taint would outweigh the preferences by which tests put a pod on a node.
    "packing": {"enabled": False},
    "minNodes": 1,
    "verifyWake": False,
    "pollInterval": "300ms",
    "bootstrapCooldownSeconds": 0,
    "cooldown": "0s",
    "bootCooldown": "0s",
    "unneededFor": "0s",
    "drain": {"timeout": "30s", "settle": "200ms"},
    "shutdownTimeout": "30s",
    "shutdownSettleTime": "0s",
    "wolBootTimeoutSeconds": 30,
    "replacement": {"waitInterval": "0s", "joinTimeout": "60s", "timeZone": "UTC"},
}


class ControllerUnderTest(Controller):
    async def restart(self, config=None, *, wait=True):
        """Stops it with SIGTERM if it runs, and starts it with `config` laid over what it had."""
        if self.is_running:
            await self.stop()
        self.config = merged(self.config, config or {})
        await self.start(wait=wait)

    def output(self):
        return self.log_file.read_text()

    def logs(self, *words):
        """The JSON log records whose line holds every one of `words`."""
        lines = self.output().split("\n")[:-1]
        return [json.loads(line) for line in lines if line.startswith("{") and all(w in line for w in words)]

    async def metric(self, name, **labels):
        """The sum of the samples with that name and those labels; None if there are none."""
        values = [
            sample.value
            for family in text_string_to_metric_families(await self.metrics_text())
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        return sum(values) if values else None

    async def node(self, name):
        """That node's entry in the status; empty while there is none."""
        return next((node for node in (await self.status()).get("nodes", []) if node["name"] == name), {})

    async def says(self, name, reason, *words):
        """Whether the status gives that reason for the node, with `words` in its detail."""
        node = await self.node(name)
        return node.get("reason") == reason and all(word in node["detail"] for word in words)


async def events(api, reason=None, about=None):
    """The messages of the Events with that reason, about the object of that name."""
    selectors = {"reason": reason, "involvedObject.name": about}
    fields = ",".join(f"{field}={value}" for field, value in selectors.items() if value)
    return [event.get("message", "") for event in await api.list("Event", fields=fields)]
