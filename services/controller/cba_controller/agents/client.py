"""The HTTP client for the node agents: this project's, and those of the Go project that it replaces."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from cba_controller.agents.discovery import Agent
from cba_controller.agents.http import Http, Malformed, Reply, one_line
from cba_controller.agents.secrets import read_secret
from cba_controller.model import Denied, Node, PowerError, Refused, Unable
from cba_shared.models import HELD, ActionResult, Outcome
from cba_shared.versions import BEFORE_REPORTING, UNVERSIONED

TOKEN_FIX = "set agentTokenFile to a file that holds the agents' token"
_Report = TypeVar("_Report", bound=BaseModel)
_GATEWAY_ERRORS = (502, 504)
"""Statuses from a service mesh's proxy, which may have passed the request on."""
_NO_SUCH_ROUTE = (404, 501)
_LONGEST_VERSION = 40


@dataclass(frozen=True, slots=True)
class AgentClient:
    """Sends requests to agents, with the shared token if one is set."""

    http: Http
    token_file: str | None
    tests_token: bool
    """Whether an agent that refuses the token counts as faulty."""

    def token(self) -> tuple[str, str]:
        """Returns the token, and why it cannot be read. At most one of the two is not empty."""
        try:
            return read_secret(self.token_file, "agentTokenFile") if self.token_file else "", ""
        except Refused as error:
            return "", str(error)

    def wrong_token(self, agent: Agent) -> Denied:
        return Denied(f"{agent} refuses our token: {self.token()[1] or TOKEN_FIX}")

    async def ask(
        self,
        agent: Agent,
        path: str,
        timeout: float,
        *,
        method: str = "GET",
        with_token: bool = True,
        connect_timeout: float = math.inf,
        query: Mapping[str, str] | None = None,
    ) -> Reply:
        """Makes one request, and returns the reply whatever its status."""
        url, token = agent.url(path, query), self.token()[0] if with_token else ""
        headers = {"Authorization": f"Bearer {token}"} if token else None
        reply = await self.http.exchange(
            str(agent), method, url, timeout=timeout, connect_timeout=connect_timeout, headers=headers
        )
        if token and not reply.ok:  # The body of an error is shown, and may quote the request.
            return reply._replace(body=reply.body.replace(token.encode(), b"***"))
        return reply

    async def act(self, agent: Agent, path: str, query: Mapping[str, str], timeout: float) -> None:
        """Posts a request to act. It is sent even without a token, as the Go project's agents need none."""
        reply = await self.ask(agent, path, timeout, method="POST", query=query)
        if reply.status in (401, 403):
            raise self.wrong_token(agent)
        if not reply.ok:
            raise _failure(agent, path, reply)


def is_from_another_boot(reply: Reply, node: Node) -> bool:
    return bool(reply.boot and node.boot_id) and reply.boot != node.boot_id.lower()


def check_origin(agent: Agent, reply: Reply, node: Node, *, same_boot: bool = False) -> None:
    """Raises Refused if another machine answered at the agent's address. Older agents do not say.

    The boot ID decides only if the agent has no name, or with `same_boot`.
    """
    if reply.node not in ("", node.name):
        other = one_line(reply.node)
        raise Refused(f"{other} answers at the address of {agent}: wait for its pod's new address")
    if (same_boot or not reply.node) and is_from_another_boot(reply, node):
        raise Refused(f"{agent} answers from another boot than its Node shows: wait for its kubelet")


def read_report(agent: Agent, path: str, reply: Reply, model: type[_Report]) -> _Report:
    """Parses an agent's reply. Raises Malformed for a bad body, and PowerError for an error status."""
    if not reply.ok:
        raise _failure(agent, path, reply)
    try:
        return model.model_validate_json(reply.body)
    except ValidationError as error:
        first = error.errors()[0]
        cause = one_line(": ".join([*map(str, first["loc"]), first["msg"].removeprefix("Value error, ")]))
        raise Malformed(f"{agent} sent a malformed reply to {path} ({cause})") from None


def version_of(named: str | None, *, is_ours: bool) -> str:
    """Returns the version to show for an agent. `is_ours` tells one of 0.1.0 from the Go original's."""
    return named[:_LONGEST_VERSION] if named else BEFORE_REPORTING if is_ours else UNVERSIONED


def _failure(agent: Agent, path: str, reply: Reply) -> PowerError:
    """Turns an error reply into Refused if the agent certainly did nothing, and else into PowerError."""
    try:
        result = ActionResult.model_validate_json(reply.body)
    except ValidationError:
        outcome: Outcome = "unknown" if reply.status in _GATEWAY_ERRORS else "refused"
        result = ActionResult(outcome=outcome, detail=reply.body.decode(errors="replace"))
    detail = "install this project's agent, and check its port" if reply.status == 404 else result.detail
    message = f"{agent} answered {path} with {reply.status_line}: {one_line(detail) or 'see its log'}"
    if result.outcome != "refused":
        return PowerError(message)
    # An agent that names no version sends no code either. Taking its refusal to pass keeps the machine on.
    lasts = reply.status == 503 and reply.version and result.code != HELD
    return Unable(message) if lasts or reply.status in _NO_SUCH_ROUTE else Refused(message)
