"""Run inside a release, it prints one of each kind of state that its own fault histories store."""

import json

from tests.support.model import history, oracle

KIND = ("phase", "suspendPhase", "cause", "shedCause", "awaiting")
found, node_written = {}, oracle.Oracle.node_written


def note(self, before, after):
    node_written(self, before, after)
    state = json.loads(text := after.annotations.get("cba.dev/state", "{}"))
    kind = (*(str(state.get(key)) for key in KIND), "resumes" in state, "holdBegun" in state)
    found[kind] = max(found.get(kind, ""), text, key=len)


oracle.Oracle.node_written = note
for seed in range(300):
    history.live(seed)
print("\n".join(text for _, text in sorted(found.items()) if text != "{}"))
