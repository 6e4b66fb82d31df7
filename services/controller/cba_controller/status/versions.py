"""Puts the versions of the nodes' agents and host scripts into words, for `cba check`."""

from collections import Counter
from collections.abc import Iterator, Mapping

from cba_controller.status.schema import PowerStatus
from cba_shared.versions import OLD_SCRIPT, RENEW_SCRIPT, UNVERSIONED

_SCRIPT = "host script"
_FIELDS = {
    "metrics agent": "metrics_version",
    "power-off agent": "agent_version",
    "relay": "relay_version",
    _SCRIPT: "script_version",
}


def usual_versions(power: Mapping[str, PowerStatus]) -> dict[str, str]:
    """Returns the commonest version of each part that some node has reported."""
    usual = {}
    for part, field in _FIELDS.items():
        if counts := Counter(filter(None, (getattr(each, field) for each in power.values()))):
            # In a tie, the newer one is the rule.
            usual[part] = max(counts, key=lambda v: (counts[v], v != UNVERSIONED, _padded(v)))
    return usual


def version_remarks(power: PowerStatus, usual: Mapping[str, str]) -> Iterator[str]:
    """Yields how a node's parts differ from the usual ones, and that its script is too old, if it is."""
    for part, field in _FIELDS.items():
        version = getattr(power, field)
        if (part, version) == (_SCRIPT, UNVERSIONED):
            yield OLD_SCRIPT
        elif version and version != usual[part]:
            fix = f": to renew a script, {RENEW_SCRIPT}" if part == _SCRIPT else ""
            yield f"its {part} is {version}, and the usual one is {usual[part]}{fix}"


def _padded(version: str) -> list[str]:
    return [number.zfill(8) for number in version.split(".")]
