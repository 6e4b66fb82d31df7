"""The shapes of the pods that common add-ons run by default: owners, volumes, tolerations and spread."""

import contextlib

from cba_sandbox import workloads
from cba_sandbox.api import SandboxApiError
from tests.support.sandbox_waiting import eventually

LINUX = {"kubernetes.io/os": "linux"}
EVERY_TAINT = [{"operator": "Exists"}]
CRITICAL = [
    {"key": "CriticalAddonsOnly", "operator": "Exists"},
    {"key": "node-role.kubernetes.io/control-plane", "operator": "Exists", "effect": "NoSchedule"},
]


def shaped(make, name, *replicas, empty_dirs=None, host_paths=None, read_only=False, env=None, **spec):
    """`empty_dirs` gives the mount path of each volume by name, and `host_paths` that of each hostPath."""
    empty_dirs, host_paths = empty_dirs or {}, host_paths or {}
    volumes = [{"name": volume, "emptyDir": {}} for volume in empty_dirs]
    volumes += [{"name": f"host-{i}", "hostPath": {"path": path}} for i, path in enumerate(host_paths)]
    paths = (*empty_dirs.values(), *host_paths.values())
    manifest = make(name, *replicas, cpu="50m", volumes=volumes, **spec)
    manifest["spec"]["template"]["spec"]["containers"][0] |= {
        "env": [{"name": key, "value": value} for key, value in (env or {}).items()],
        "volumeMounts": [
            {"name": volume["name"], "mountPath": path, "readOnly": read_only}
            for volume, path in zip(volumes, paths, strict=True)
        ],
    }
    return manifest


def deployment(name, replicas=1, **options):
    return shaped(workloads.deployment, name, replicas, **options)


def daemon_set(name, **options):
    return shaped(workloads.daemon_set, name, **options)


def rather_apart(app):
    term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": app}}}
    preferred = [{"weight": 1, "podAffinityTerm": term}]
    return {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}


def k3s():
    spread = {"topologyKey": "kubernetes.io/hostname", "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
    spread["labelSelector"] = {"matchLabels": {"app": "coredns"}}
    return [
        deployment("coredns", tolerations=CRITICAL, nodeSelector=LINUX, topologySpreadConstraints=[spread]),
        deployment("local-path-provisioner", tolerations=CRITICAL),
        deployment("metrics-server", tolerations=CRITICAL, empty_dirs={"tmp-dir": "/tmp"}),
        deployment("traefik", tolerations=CRITICAL, empty_dirs={"data": "/data", "tmp": "/tmp"}),
        daemon_set("svclb-traefik", tolerations=CRITICAL),
        workloads.job("helm-install-traefik", run_s=0.1),
    ]


def longhorn(nodes):
    sockets = {"/var/lib/kubelet/plugins/driver.longhorn.io": "/csi/"}
    sidecars = [
        deployment(name, 3, host_paths=sockets, env={"ADDRESS": "/csi/csi.sock"}, affinity=rather_apart(name))
        for name in ("csi-attacher", "csi-provisioner", "csi-resizer", "csi-snapshotter")
    ]
    disks = {"/var/lib/longhorn/": "/var/lib/longhorn/", "/dev": "/host/dev", "/proc": "/host/proc"}
    root = [{"name": "host", "hostPath": {"path": "/"}}]
    manager = {"labels": {"longhorn.io/component": "instance-manager"}, "cpu": "960m", "volumes": root}
    return [
        *sidecars,
        workloads.budget("csi-attacher", minAvailable=1),
        workloads.budget("csi-provisioner", minAvailable=1),
        deployment("longhorn-driver-deployer"),
        deployment("longhorn-ui", 2, empty_dirs={"nginx-cache": "/var/cache/nginx/", "var-run": "/var/run/"}),
        daemon_set("longhorn-manager", host_paths=disks),
        daemon_set("longhorn-csi-plugin", host_paths=sockets | {"/var/lib/kubelet/pods": "/pods"}),
        *(workloads.pod(f"instance-manager-{node}", nodeName=node, **manager) for node in nodes),
    ]


def argo_cd():
    scratch = {"argocd-home": "/home/argocd", "argocd-application-controller-tmp": "/tmp"}
    return [
        shaped(workloads.stateful_set, "argocd-application-controller", 1, empty_dirs=scratch),
        deployment("argocd-repo-server", empty_dirs={"tmp": "/tmp", "helm-working-dir": "/helm-working-dir"}),
        deployment("argocd-server", affinity=rather_apart("argocd-server"), empty_dirs={"tmp": "/tmp"}),
        deployment("argocd-redis", affinity=rather_apart("argocd-redis")),
    ]


def flux():
    return [
        deployment("source-controller", nodeSelector=LINUX, empty_dirs={"data": "/data", "tmp": "/tmp"}),
        deployment("kustomize-controller", nodeSelector=LINUX, empty_dirs={"temp": "/tmp"}),
    ]


def metallb():
    return [
        deployment("metallb-controller", nodeSelector=LINUX),
        daemon_set("metallb-speaker", hostNetwork=True, tolerations=CRITICAL),
    ]


def nvidia_operator():
    driver = {"/run/nvidia": "/run/nvidia", "/var/log": "/var/log"}
    return [
        deployment("gpu-operator", host_paths={"/etc/os-release": "/host-etc/os-release"}, read_only=True),
        deployment("node-feature-discovery-master", tolerations=CRITICAL),
        daemon_set("node-feature-discovery-worker", host_paths={"/boot": "/host-boot"}, read_only=True),
        daemon_set("nvidia-driver", host_paths=driver),
        daemon_set("nvidia-device-plugin", host_paths={"/var/lib/kubelet/device-plugins": "/plugins"}),
    ]


def network_agents():
    """Cilium's and Calico's agents, which tolerate every taint."""
    return [
        daemon_set("cilium", tolerations=EVERY_TAINT, host_paths={"/opt/cni/bin": "/host/opt/cni/bin"}),
        daemon_set("calico-node", tolerations=EVERY_TAINT, host_paths={"/var/lib/calico": "/var/lib/calico"}),
    ]


def all_of_them(nodes):
    return [*k3s(), *longhorn(nodes), *argo_cd(), *flux(), *metallb(), *nvidia_operator(), *network_agents()]


@contextlib.asynccontextmanager
async def custom_kind(api, resource, kind):
    """Installs a CRD for the length of the block. Yields a function that writes an object."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": resource.group,
        "scope": "Namespaced",
        "names": {"plural": resource.plural, "kind": kind},
        "versions": [{"name": resource.version, "served": True, "storage": True, "schema": schema}],
    }
    versions = {}

    async def is_served():
        with contextlib.suppress(SandboxApiError):
            return await api.request("GET", resource.path())

    async def uninstalled():
        return not await api.find("CustomResourceDefinition", str(resource))

    async def write(name, **fields):
        metadata = {"name": name, "resourceVersion": versions.get(name)}
        body = {"apiVersion": f"{resource.group}/{resource.version}", "kind": kind, "metadata": metadata}
        method, named = ("PUT", name) if name in versions else ("POST", "")
        written = await api.request(method, resource.path(named, "default"), body | fields)
        versions[name] = written["metadata"]["resourceVersion"]

    await api.create({"kind": "CustomResourceDefinition", "metadata": {"name": str(resource)}, "spec": spec})
    try:
        await eventually(is_served)
        yield write
    finally:
        await api.delete("CustomResourceDefinition", str(resource))
        await eventually(uninstalled)
