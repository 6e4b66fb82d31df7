"""Has the API server review the tokens that an agent is sent."""

import asyncio
import base64
import hashlib
import ssl
import time
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

import aiohttp
from pydantic import BaseModel, Field

from cba_shared.models import EARLY, HELD
from cba_shared.refusal import Refusal, unauthorized
from cba_shared.settings import GuardedSettings

_PATH = "/apis/authentication.k8s.io/v1/tokenreviews"
_REVIEW_TIMEOUT_S = 30
_ORDER_TIMEOUT_S = 4
"""With the time that the host may take, this is still less than the controller waits."""
_CONNECTIONS = 4
_MOST_REMEMBERED = 4096


class Demand(NamedTuple):
    """What a request's token must be for: any one of `audiences`."""

    audiences: tuple[str, ...]
    once: bool = False


class _Claims(BaseModel):
    sub: str
    aud: list[str]
    iat: int
    exp: int
    jti: str = ""
    bound_to: dict[str, Any] = Field(default={}, alias="kubernetes.io")


def _now() -> float:
    """A clock that nobody can set, and that goes on during a suspend."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(ascii(parts).encode()).digest()


class Reviewer:
    """Accepts the tokens of one service account, each for its audience alone.

    It needs no file to stop a second use. It remembers the orders that it has seen, and refuses any that
    was minted before that memory began.
    """

    def __init__(self, settings: GuardedSettings) -> None:
        self._settings = settings
        self._spent: set[bytes] = set()
        self._spent_since = _now()
        self._good_until: dict[bytes, float] = {}
        self._under_way: dict[bytes, asyncio.Task[Refusal | None]] = {}
        self._connections = asyncio.Semaphore(_CONNECTIONS)

    async def admit(self, token: str, demand: Demand) -> None:
        """Raises Refusal unless the token allows what is demanded."""
        claims = self._read(token, demand)
        if demand.once:
            return await self._spend(token, claims, demand)
        key = _digest(token, demand)
        if self._good_until.get(key, 0) > _now():
            return None
        if key not in self._under_way:
            if len(self._under_way) >= _MOST_REMEMBERED // 16:
                raise Refusal(503, "too many tokens are waiting for their review", code=HELD)
            self._under_way[key] = asyncio.create_task(self._remember(key, token, claims, demand))
        # A slow review outlives a caller that gives up, so that its next try is answered at once.
        if refusal := await asyncio.shield(self._under_way[key]):
            raise refusal
        return None

    def _read(self, token: str, demand: Demand) -> _Claims:
        """Refuses what no review could save. The claims are proven only once the review has passed."""
        try:
            _, payload, _ = token.split(".")
            claims = _Claims.model_validate_json(base64.urlsafe_b64decode(payload + "=="))
        except ValueError:
            raise unauthorized("wrong token: `cba token NODE ACTION` prints one") from None
        # A kubelet can mint tokens for its pods' accounts, but only ones that are bound to the pod.
        if claims.sub != self._settings.orders_from or "pod" in claims.bound_to:
            raise unauthorized(f"wrong token: it was not minted for {self._settings.orders_from} itself")
        if set(claims.aud).isdisjoint(demand.audiences):
            raise unauthorized("wrong token: it is for another node, action or boot")
        return claims

    async def _spend(self, token: str, claims: _Claims, demand: Demand) -> None:
        # By its claims, as one token can be spelt in several ways.
        key = _digest(claims.jti, claims.iat, claims.aud)
        if key in self._spent:
            raise unauthorized("the token has been used: mint another")
        if len(self._spent) >= _MOST_REMEMBERED:
            self._spent, self._spent_since = set(), _now()
        # Before the review: an order that was refused for want of one must not work later.
        self._spent.add(key)
        asked_at = _now()
        server_time = await self._review(token, demand, _ORDER_TIMEOUT_S)
        # Both times are the API server's, in whole seconds. The node's own clock may be wrong.
        if claims.iat < server_time + 1 - (asked_at - self._spent_since):
            raise unauthorized("the token may be from before this agent started: mint another", code=EARLY)

    async def _remember(self, key: bytes, token: str, claims: _Claims, demand: Demand) -> Refusal | None:
        try:
            server_time = await self._review(token, demand, _REVIEW_TIMEOUT_S)
        except Refusal as refusal:
            return refusal
        finally:
            del self._under_way[key]
        now = _now()
        self._good_until = {known: until for known, until in self._good_until.items() if until > now}
        self._good_until[key] = now + claims.exp - server_time - 1
        return None

    async def _review(self, token: str, demand: Demand, timeout: float) -> float:
        """Returns the API server's time if it vouches for the token, and else raises Refusal."""
        try:
            async with asyncio.timeout(timeout), self._connections:
                status, server_time = await self._post({"token": token, "audiences": demand.audiences})
        except (aiohttp.ClientError, OSError, ValueError, KeyError) as error:
            cause = str(error) or "no answer in time"
            raise Refusal(503, f"the API server did not review the token: {cause}", code=HELD) from None
        if (
            not status.get("authenticated")
            or status.get("user", {}).get("username") != self._settings.orders_from
            or set(status.get("audiences", ())).isdisjoint(demand.audiences)
        ):
            raise unauthorized("wrong token: the API server rejects it, as it does once one has expired")
        return server_time

    async def _post(self, spec: object) -> tuple[dict[str, Any], float]:
        """Reads our files and connects anew each time: the files rotate, and a suspend kills a connection."""
        directory = self._settings.account_dir
        headers = {"Authorization": f"Bearer {(directory / 'token').read_text().strip()}"}
        tls = ssl.create_default_context(cafile=directory / "ca.crt")
        url = self._settings.api_url() + _PATH
        async with (
            aiohttp.ClientSession(raise_for_status=True) as session,
            session.post(url, json={"spec": spec}, headers=headers, ssl=tls, allow_redirects=False) as reply,
        ):
            return (await reply.json())["status"], parsedate_to_datetime(reply.headers["Date"]).timestamp()
