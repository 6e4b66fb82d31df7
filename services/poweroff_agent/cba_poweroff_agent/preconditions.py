"""A request may name its node, its boot, its count of resumes and its deadline. A stray one does nothing."""

import re
import socket
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

from pydantic import AwareDatetime, BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints

from cba_shared.network import read_value
from cba_shared.refusal import Refusal
from cba_shared.settings import BOOT_ID_FILE


def _restore_plus(text: str) -> str:
    """An unescaped `+02:00` in a query arrives with a space for its sign."""
    return re.sub(r"(?<=:\d\d)(\.\d+)? (\d\d:\d\d)$", r"\1+\2", text)


Name = Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True, min_length=1)]
RESUMES_FILE = "power/suspend_stats/success"


def read_resumes(sys_root: Path) -> int | None:
    """How often the machine has resumed since it booted, or None if its kernel keeps no count."""
    text = read_value(sys_root / RESUMES_FILE)
    return int(text) if text.isdecimal() else None


class Preconditions(BaseModel):
    # A misspelt precondition must not turn into an unconditional power-off.
    model_config = ConfigDict(extra="forbid")

    node: Name | None = None
    boot_id: Name | None = Field(default=None, alias="bootId")
    resumes: int | None = Field(default=None, ge=0)
    not_after: Annotated[AwareDatetime, BeforeValidator(_restore_plus)] | None = Field(
        default=None, alias="notAfter"
    )

    def enforce(self, node_name: str | None, proc_root: Path, sys_root: Path) -> None:
        # With no name set, a boot ID proves the machine. Failing that, a kubelet goes by the host's name.
        if self.node and (node_name or not self.boot_id):
            own_name = (node_name or socket.gethostname()).strip().lower()
            if self.node != own_name:
                raise Refusal(409, f"the request is for node {self.node!r}, but this is {own_name!r}")
        if self.boot_id:
            path = proc_root / BOOT_ID_FILE
            own_boot = read_value(path).lower()
            if not own_boot:
                raise Refusal(503, f"cannot compare bootId, as {path} is unreadable")
            if self.boot_id != own_boot:
                raise Refusal(409, f"the request is for boot {self.boot_id!r}, and this is another boot")
        if self.resumes is not None:
            if (resumes := read_resumes(sys_root)) is None:
                raise Refusal(503, f"cannot compare resumes, as {sys_root / RESUMES_FILE} is unreadable")
            if self.resumes != resumes:
                raise Refusal(409, f"the request is for resumes={self.resumes}, and the count is {resumes}")
        now = datetime.now(UTC)
        if self.not_after and now > self.not_after:
            deadline, clock = self.not_after.isoformat(), now.isoformat(timespec="milliseconds")
            raise Refusal(409, f"the request is late: notAfter is {deadline}, and this clock says {clock}")
