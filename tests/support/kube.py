"""What the tests of the controller's Kubernetes layer share."""

import json
import secrets

from cba_controller.kube.rbac import OWN
from tests.support.sandbox_waiting import eventually

RBAC = "rbac.authorization.k8s.io"


def node_manifest(name, **metadata):
    return {"kind": "Node", "metadata": {"name": name, **metadata}}


def pod_manifest(name, node="", labels=None, **spec):
    return {
        "kind": "Pod",
        "metadata": {"name": name, "labels": labels or {}},
        "spec": {"containers": [{"name": "main", "image": "app"}], "nodeName": node, **spec},
    }


def state_manifest(text):
    return {
        "kind": "ConfigMap",
        "metadata": {"name": "cluster-bare-autoscaler-state"},
        "data": {"state.json": text},
    }


def write_kubeconfig(plane, path, *, user=None, port=None):
    """The administrator's, but for the given `user` entry or the `port` of a proxy."""
    config = json.loads(plane.kubeconfig.read_text())
    if user is not None:
        config["users"][0]["user"] = user
    if port:
        config["clusters"][0]["cluster"]["server"] = f"https://127.0.0.1:{port}"
    path.write_text(json.dumps(config))
    return path


async def new_account(api, rights):
    """A service account of the default namespace with just these rights: its name and its token."""
    account = f"test-{secrets.token_hex(4)}"
    token = await api.token_for(account)
    await grant(api, account, rights)
    return account, token


async def grant(api, account, rights):
    for scope in {right.namespace for right in rights}:
        scoped = [right for right in rights if right.namespace == scope]
        kind = "Role" if scope else "ClusterRole"
        metadata = {"name": f"{account}-{secrets.token_hex(4)}"}
        if scope:
            metadata["namespace"] = "default" if scope == OWN else scope
        rules = [
            {"apiGroups": [r.group], "resources": [r.resource], "verbs": r.verbs, "resourceNames": r.names}
            for r in scoped
        ]
        await api.create({"kind": kind, "metadata": metadata, "rules": rules})
        await api.create(
            {
                "kind": f"{kind}Binding",
                "metadata": metadata,
                "roleRef": {"apiGroup": RBAC, "kind": kind, "name": metadata["name"]},
                "subjects": [{"kind": "ServiceAccount", "name": account, "namespace": "default"}],
            }
        )
        await eventually(lambda: _may(api, account, scoped[0], metadata.get("namespace", "")))  # noqa: B023


async def _may(api, account, right, namespace):
    resource, _, subresource = right.resource.partition("/")
    attributes = {
        "group": right.group,
        "resource": resource,
        "subresource": subresource,
        "verb": right.verbs[0],
        "namespace": namespace,
        "name": "".join(right.names[:1]),
    }
    spec = {"user": f"system:serviceaccount:default:{account}", "resourceAttributes": attributes}
    review = await api.request("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", {"spec": spec})
    return review["status"]["allowed"]


def record_calls(client):
    """A list that gains the method and path of each of the client's calls, watches aside."""
    calls, send = [], client._transport.send

    def recording(method, path, query, *arguments):
        if "watch" not in query:
            calls.append((method, path))
        return send(method, path, query, *arguments)

    client._transport.send = recording
    return calls
