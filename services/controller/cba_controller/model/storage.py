"""The stores that keep data on the nodes' own disks: how their pods are known, and their health."""

from msgspec import Struct

from cba_controller.model.constraints import Labels

CONFIRMED_HEALTHY = "cba.dev/storage-healthy"
"""A person's word on a Node that its stores are healthy. It holds a time, so that it lapses."""

LONGHORN, ROOK = "Longhorn", "Ceph"
STORAGE_PODS: tuple[tuple[str, Labels], ...] = (
    (ROOK, {"app": "rook-ceph-osd"}),
    (ROOK, {"app": "rook-ceph-mon"}),
    ("ceph-helm", {"application": "ceph", "component": "osd"}),
    ("ceph-helm", {"application": "ceph", "component": "mon"}),
    ("LINSTOR", {"app.kubernetes.io/component": "linstor-satellite"}),
    ("LINSTOR", {"app": "linstor-node"}),
    ("LINSTOR", {"app.kubernetes.io/component": "piraeus-node"}),
    ("LINSTOR", {"role": "piraeus-node"}),
    ("Mayastor", {"app": "io-engine"}),
    ("Mayastor", {"app": "mayastor"}),
    ("cStor", {"app": "cstor-pool"}),
    ("Jiva", {"openebs.io/component": "jiva-replica"}),
    ("Jiva", {"openebs.io/replica": "jiva-replica"}),
    ("Portworx", {"name": "portworx"}),
    ("GlusterFS", {"glusterfs-node": "pod"}),
    ("SeaweedFS", {"app.kubernetes.io/name": "seaweedfs", "app.kubernetes.io/component": "volume"}),
)
"""Each store, with the labels of the pods that hold its data. Longhorn is known by its Replica objects."""


class CephHealth(Struct, frozen=True, gc=False):
    """What Rook last wrote in the status of a CephCluster."""

    namespace: str
    problem: str = ""
    """Empty for HEALTH_OK."""
    checked_at: float = 0
