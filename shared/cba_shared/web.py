"""What every agent's application has: health, metrics, a version, the token, a body limit, JSON errors."""

import asyncio
import hmac
import logging
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import quote

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry, Counter, generate_latest
from pydantic import BaseModel, ValidationError

from cba_shared import audiences, version
from cba_shared.models import BOOT_HEADER, NODE_HEADER, ActionResult
from cba_shared.refusal import Refusal, unauthorized
from cba_shared.reviews import Demand, Reviewer
from cba_shared.settings import AgentSettings, GuardedSettings, TokenError, causes
from cba_shared.versions import VERSION_HEADER

MAX_BODY_BYTES = 64 * 1024
BODY_TIMEOUT_S = 10
REGISTRY = web.AppKey("registry", CollectorRegistry)
CHECK_TIMEOUT_S = 1.5
"""Less than the controller waits for a probe, as it needs the MAC even while the API server is slow."""
_REVIEWER = web.AppKey("reviewer", Reviewer)

DemandOf = Callable[[web.Request], Demand]
Query = TypeVar("Query", bound=BaseModel)
log = logging.getLogger(__name__)


def answer(model: BaseModel, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.json_response(text=model.model_dump_json() + "\n", status=status, headers=headers)


def parse_query(request: web.Request, model: type[Query]) -> Query:
    for name in request.query:
        if len(request.query.getall(name)) > 1:
            raise Refusal(400, f"{name}: given more than once")
    try:
        return model.model_validate(dict(request.query))
    except ValidationError as error:
        raise Refusal(400, "; ".join(f"{name}: {cause}" for name, cause in causes(error))) from None


def agent_app(
    settings: AgentSettings, health_note: Callable[[], str] = str, demand: DemandOf = lambda _: Demand(())
) -> web.Application:
    """An application in which every POST route needs the token. It holds no process-wide state.

    `health_note` says what the host still lacks. It never fails the probe, as a restart would not help.
    `demand` says what a minted token must be for, to allow a POST.
    """
    registry, own_version = CollectorRegistry(), version()
    requests = Counter("cba_agent_requests", "Requests answered", ["route", "status"], registry=registry)

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            _check_route(request)
            if request.method == hdrs.METH_POST and isinstance(settings, GuardedSettings):
                await _check_token(request, settings, demand)
            await _check_body(request)
            response = await handler(request)
        except Refusal as refusal:
            level = logging.DEBUG if refusal.status == 404 else logging.WARNING
            log.log(level, "refused %s %r from %s: %s", request.method, request.path, request.remote, refusal)
            result = ActionResult(outcome="refused", detail=str(refusal), code=refusal.code)
            response = answer(result, refusal.status, refusal.headers)
        # Only known paths become labels, so that a scanner cannot grow the registry.
        route = request.path if request.match_info.http_exception is None else "other"
        requests.labels(route, response.status).inc()
        response.headers[VERSION_HEADER] = own_version
        response.headers[NODE_HEADER] = quote((settings.node_name or "").strip().lower())
        response.headers[BOOT_HEADER] = quote(settings.boot_id())
        return response

    async def healthz(_: web.Request) -> web.Response:
        return web.json_response({"status": "ok", "detail": health_note()})

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(registry), content_type="text/plain; version=0.0.4")

    app = web.Application(middlewares=[guard], handler_args={"auto_decompress": False})
    app[REGISTRY] = registry
    if isinstance(settings, GuardedSettings):
        app[_REVIEWER] = Reviewer(settings)
    app.add_routes([web.get("/healthz", healthz), web.get("/metrics", metrics)])
    return app


def _check_route(request: web.Request) -> None:
    miss = request.match_info.http_exception
    if isinstance(miss, web.HTTPMethodNotAllowed):
        allowed = ", ".join(sorted(miss.allowed_methods))
        raise Refusal(405, f"this route answers only {allowed}", {"Allow": allowed})
    if miss is not None:
        raise Refusal(miss.status, "this agent has no such route")


async def may_act(request: web.Request, settings: GuardedSettings) -> bool:
    """Lets a caller find out whether its orders would be taken, with a token that orders nothing."""
    try:
        async with asyncio.timeout(CHECK_TIMEOUT_S):
            await _check_token(request, settings, lambda _: Demand((audiences.CHECK,)))
    except TimeoutError:
        log.warning("the API server is slow to review a token")
    except Refusal as refusal:
        log.log(logging.DEBUG if refusal.status == 401 else logging.WARNING, "%s", refusal)
    else:
        return True
    return False


async def _check_token(request: web.Request, settings: GuardedSettings, demand: DemandOf) -> None:
    try:
        expected = settings.current_token()
    except TokenError as error:
        log.error("%s", error)
        raise unauthorized("the agent's token file is empty or unreadable: see its log") from None
    if expected is None and not settings.orders_from:
        return
    scheme, _, given = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
    if scheme.lower() != "bearer":
        raise unauthorized("no token: send the header 'Authorization: Bearer TOKEN'")
    # As bytes, because compare_digest raises on text that is not ASCII.
    if expected and hmac.compare_digest(
        *(t.encode(errors="surrogateescape") for t in (given.strip(), expected))
    ):
        return
    if not settings.orders_from:
        raise unauthorized("wrong token")
    await request.app[_REVIEWER].admit(given.strip(), demand(request))


async def _check_body(request: web.Request) -> None:
    """No route uses a body, but one is read to its end first: a chunked one declares no size."""
    too_large = Refusal(413, f"the body is larger than {MAX_BODY_BYTES // 1024} KiB")
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise too_large
    size = 0
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            async for chunk in request.content.iter_any():
                size += len(chunk)
                if size > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise Refusal(408, f"the body did not arrive within {BODY_TIMEOUT_S} s") from None
    except (web.RequestPayloadError, ConnectionError) as error:
        raise Refusal(400, f"the body is malformed or cut short: {error}") from None
