"""`cba simulate --prometheus`, against a real Prometheus that holds backfilled series."""

import contextlib
import json
import subprocess
import time
from collections import defaultdict

import pytest

from cba_controller.model import Taint
from cba_controller.model.constraints import Toleration
from cba_controller.simulator.files import read_jobs, read_machines
from cba_controller.simulator.workload import GPU, Job, MachineDescription
from cba_sandbox.processes import ProcessGroup, environment, free_ports, own_command
from tests.support.builders import GIB, HOUR
from tests.support.programs import needs

pytestmark = needs("prometheus", "promtool", "curl")
SPAN = 26 * HOUR
START = int(time.time()) // 120 * 120 - SPAN - 240


class Series:
    """Samples as kube-state-metrics gives them, two minutes apart."""

    def __init__(self):
        self.lines = defaultdict(list)

    def add(self, metric, value, begin=0, end=SPAN, **labels):
        named = ",".join(f'{key}="{text}"' for key, text in labels.items())
        self.lines[metric] += [f"{metric}{{{named}}} {value} {START + t}" for t in range(begin, end + 1, 120)]

    def node(self, name, end=SPAN, **resources):
        for resource, amount in {"cpu": 8, "memory": 32 * GIB, "pods": 110, **resources}.items():
            self.add("kube_node_status_allocatable", amount, 0, end, node=name, resource=resource)

    def pod(self, name, node, owner, begin, end, *, finished=None, replicas=("a",), **requests):
        pod = {"namespace": "lab", "pod": name, "uid": f"{name}-{begin}"}
        for instance in replicas:
            self.add(
                "kube_pod_info", 1, begin, end, node=node, created_by_kind=owner, instance=instance, **pod
            )
            for container in ("main", "sidecar"):
                for resource, amount in requests.items():
                    labels = {
                        "container": container,
                        "node": node,
                        "resource": resource,
                        "instance": instance,
                    }
                    self.add("kube_pod_container_resource_requests", amount / 2, begin, end, **labels, **pod)
        if finished:
            self.add("kube_pod_created", START + begin - 50, begin, end, **pod)
            self.add("kube_pod_start_time", START + begin + 10, begin, end, **pod)
            self.add("kube_pod_completion_time", START + finished, finished, end, **pod)
        return pod


def recorded():
    series = Series()
    series.node("control")
    series.add("kube_node_role", 1, node="control", role="control-plane")
    series.add("kube_node_spec_taint", 1, node="control", key="control-plane", effect="NoSchedule")
    series.node("retired", end=HOUR)
    series.node("plain")
    series.add(
        "kube_node_spec_taint", 1, node="plain", key="node.kubernetes.io/unschedulable", effect="NoSchedule"
    )
    series.add("kube_node_spec_taint", 1, 0, HOUR, node="plain", key="repair", effect="NoSchedule")
    series.node("gpu", nvidia_com_gpu=2)
    series.add("kube_node_labels", 1, node="gpu", label_lab_io_gpu_type="a100")
    series.add("kube_node_spec_taint", 1, node="gpu", key="nvidia.com/gpu", effect="NoSchedule")

    series.pod("etcd", "control", "Node", 0, SPAN, cpu=1)
    series.pod("cni", "plain", "DaemonSet", 0, HOUR, cpu=0.5)
    series.pod("cni", "plain", "DaemonSet", HOUR, SPAN, cpu=0.5)
    series.pod("stuck", "", "Job", 0, HOUR, cpu=1)
    series.pod("web", "plain", "ReplicaSet", 0, SPAN, cpu=1, memory=GIB, replicas=("a", "b"))
    series.pod("tiny", "retired", "Job", 1200, 2400)
    train = series.pod("train", "gpu", "Job", HOUR, SPAN, finished=3 * HOUR, cpu=4, nvidia_com_gpu=2)
    selector = {"nodeselector_lab_io_gpu_type": "a100", "nodeselector_kubernetes_io_os": "linux"}
    series.add("kube_pod_nodeselectors", 1, HOUR, SPAN, **selector, **train)
    return "".join(f"{line}\n" for lines in series.lines.values() for line in lines) + "# EOF\n"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder, address = tmp_path_factory.mktemp("prometheus"), f"127.0.0.1:{free_ports(1)[0]}"
    (folder / "series").write_text(recorded())
    (folder / "config").touch()
    backfill = [
        "promtool",
        "tsdb",
        "create-blocks-from",
        "--max-block-duration=18h",
        "openmetrics",
        "series",
        "data",
    ]
    subprocess.run(backfill, cwd=folder, check=True, capture_output=True)
    flags = [f"--config.file={folder}/config", f"--storage.tsdb.path={folder}/data"]
    with contextlib.closing(ProcessGroup()) as group:
        group.start(
            ["prometheus", *flags, f"--web.listen-address={address}"], folder / "log", environment({})
        )
        until_ready = ["curl", "-sf", "--retry", "60", "--retry-delay", "1", "--retry-all-errors"]
        subprocess.run([*until_ready, f"{address}/-/ready"], check=True, env=environment({}))
        yield f"http://{address}"


def simulate(*arguments):
    command = [own_command("cba"), "simulate", "-o", "json", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=environment({}))


def test_a_cluster_is_read_from_its_series_and_saved(url, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("idleWatts: 100\ngroups: [{name: gpus, nodeSelector: {lab.io/gpuType: a100}}]")
    live = simulate("--prometheus", url, "--since", "2d", "--save", tmp_path, "--config", config)

    assert live.returncode == 0, live.stderr
    assert "kubernetes_io_os" in live.stderr
    size, gpu = {"cpu": 8000, "memory": 32 * GIB}, {"lab.io/gpuType": "a100"}
    assert read_machines(tmp_path / "machines.csv") == [
        MachineDescription("gpu", size | {GPU: 2000}, gpu, (Taint("nvidia.com/gpu", "NoSchedule"),)),
        MachineDescription("plain", size | {"cpu": 7500}),
    ]
    training = {"cpu": 4000, "memory": 0, GPU: 2000}, gpu, (Toleration("nvidia.com/gpu", "Exists"),)
    assert read_jobs(tmp_path / "jobs.csv") == [
        Job("lab/web", START, SPAN, {"cpu": 1000, "memory": GIB}, movable=True),
        Job("lab/tiny", START + 1200, 1200, {"cpu": 0, "memory": 0}),
        Job("lab/train", START + HOUR - 50, 2 * HOUR - 10, *training),
    ]
    summary = json.loads(live.stdout)
    assert (summary["boots"], summary["alwaysOnKwh"], round(summary["kwh"], 1)) == (2, 5.2, 2.8)
    saved = ["--machines", tmp_path / "machines.csv", "--jobs", tmp_path / "jobs.csv", "--config", config]
    assert json.loads(simulate(*saved).stdout) == summary


@pytest.mark.parametrize(
    ("address", "since", "message"),
    [
        ("{url}", "1s", "in that time"),
        ("{url}/nothing", "1d", "answers 404 Not Found"),
        ("http://me:hunter2@127.0.0.1:1", "1d", "http://127.0.0.1:1 cannot be queried"),
        ("http://127.0.0.1:1/hunter2?token=hunter2#hunter2", "1d", "http://127.0.0.1:1 cannot be queried"),
        ("{url}/nothing?token=hunter2", "1d", "answers 404 Not Found"),
        ("{url}?token=hunter2", "1s", "in that time"),
        ("{url}?timeout=hunter2", "1d", "refuses a query"),
        ("ftp://127.0.0.1", "1d", "must be an address"),
    ],
)
def test_a_server_that_cannot_be_used_is_named_with_the_cause(url, address, since, message):
    done = simulate("--prometheus", address.format(url=url), "--since", since)
    said = " ".join((done.stdout + done.stderr).split())
    assert (done.returncode, message in said, "hunter2" in said) == (1, True, False), said
