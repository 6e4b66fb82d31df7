"""What `cba` and the log say of a running controller."""

import json
import signal

import pytest
import yaml

from cba_sandbox import workloads
from tests.cli.invoking import against
from tests.support.sandbox_waiting import eventually
from tests.support.scenes import NO_MINIMUM, published, with_a_keeper


@pytest.fixture
def cba(rack):
    return against(rack.kubeconfig)


async def test_why_names_the_pod_that_woke_a_machine_and_a_changed_config_is_told(
    rack, api, start_controller, cba
):
    await with_a_keeper(rack, "a")
    controller = await start_controller({**NO_MINIMUM, "bootCooldown": "1h"})
    await eventually(lambda: rack.off() == {"a"})
    await api.create(workloads.pod("train", nodeSelector={"kubernetes.io/hostname": "a"}))
    await published(api, '"wokenFor":"it has room')
    assert "as it has room for Pending pod default/train" in (await cba("why", "a")).stdout
    assert "there is no node" in (await cba("events", "nobody", code=1)).stderr.lower()

    controller.config["minNodes"] = 2
    controller.write_config()
    await published(api, "in minNodes: restart")
    shown = await cba("config", "show")
    assert (yaml.safe_load(shown.stdout)["minNodes"], "CONFIG CHANGED" in shown.stderr) == (0, True)
    assert len(controller.logs("has changed since")) == 1
    controller.config_file.write_text("minNode: 1")
    await published(api, "a restart would fail")
    controller.config["minNodes"] = 0
    controller.write_config()
    await published(api, '"configChanged":""')

    controller.send(signal.SIGSTOP)

    async def stale():
        return json.loads((await cba("status", "-o", "json")).stdout)["stale"]

    assert "no controller is renewing the Lease" in await eventually(stale)
    controller.send(signal.SIGCONT)
