"""Which tokens a simulated machine's agents accept, and how they reach the API server to review one."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cba_controller.kube.tokens import ORDERS_ACCOUNT
from cba_sandbox.api import Json, SandboxApi
from cba_sandbox.control_plane import ControlPlane
from cba_sandbox.state_directory import machine_directory


@dataclass(frozen=True, slots=True)
class AgentTokens:
    plane: ControlPlane
    api: SandboxApi
    token_file: Path

    async def settings_for(self, pod: Json) -> dict[str, Any]:
        """A chart's pod accepts what its variables say. The sandbox's own accept both kinds of token."""
        spec, namespace = pod["spec"], pod["metadata"]["namespace"]
        variables = {each["name"]: each.get("value") for each in spec["containers"][0].get("env", [])}
        static = {"token_file": self.token_file}
        if "CBA_TOKEN_FILE" in variables:
            return static
        if user := variables.get("CBA_ORDERS_FROM"):
            return self._reviewing(pod, user, await self.api.token_for(spec["serviceAccountName"], namespace))
        user = f"system:serviceaccount:{namespace}:{ORDERS_ACCOUNT}"
        return static | self._reviewing(pod, user, self.plane.token)

    def _reviewing(self, pod: Json, user: str, own_token: str) -> dict[str, Any]:
        account = pod["spec"].get("serviceAccountName", "sandbox")
        directory = machine_directory(self.token_file.parent, pod["spec"]["nodeName"]) / "accounts" / account
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        (directory / "token").write_text(own_token)
        shutil.copyfile(self.plane.certificates.authority, directory / "ca.crt")
        return {"orders_from": user, "api_server": self.plane.url, "account_dir": directory}
