"""The Wake-on-LAN relay's settings and routes."""

import logging
from ipaddress import IPv4Network, ip_address

from aiohttp import web
from pydantic import BaseModel, Field

from cba_shared import audiences
from cba_shared.models import ActionResult, Address, Mac, NetworksReport
from cba_shared.network import link_is_down, read_routes
from cba_shared.refusal import Refusal
from cba_shared.reviews import Demand
from cba_shared.settings import PORT_HELP, GuardedSettings, Port
from cba_shared.web import agent_app, answer, may_act, parse_query
from cba_shared.wol import WOL_PORT, send_magic_packet

log = logging.getLogger(__name__)


class Settings(GuardedSettings):
    port: Port = Field(default=9102, description=PORT_HELP)
    wol_port: Port = Field(default=WOL_PORT, gt=0, description="UDP port that magic packets go to")
    only_to: IPv4Network | None = Field(default=None, description="send to no address outside this subnet")


class WakeQuery(BaseModel):
    mac: Mac
    # No default: 255.255.255.255 leaves by one interface only, and often by the wrong one.
    broadcast: Address


def _demand(request: web.Request) -> Demand:
    return Demand((audiences.to_wake(parse_query(request, WakeQuery).mac),))


def create_app(settings: Settings) -> web.Application:
    async def wake(request: web.Request) -> web.Response:
        query = parse_query(request, WakeQuery)
        if settings.only_to and ip_address(query.broadcast) not in settings.only_to:
            raise Refusal(400, f"broadcast: this relay sends only to {settings.only_to}")
        packet = f"magic packet for {query.mac} to {query.broadcast} port {settings.wol_port}"
        try:
            send_magic_packet(query.mac, query.broadcast, settings.wol_port)
        except (OSError, UnicodeError) as error:
            raise Refusal(503, f"cannot send the {packet}: {error}") from None
        log.info("sent the %s, as %s asked", packet, request.remote)
        return answer(ActionResult(outcome="accepted", detail=f"sent the {packet}"))

    async def networks(request: web.Request) -> web.Response:
        try:
            routes = read_routes(settings.proc_root)
        except OSError as error:
            raise Refusal(503, f"cannot read the routes: {error}") from None
        broadcasts = {
            route.broadcast
            for route in routes
            if route.broadcast and not link_is_down(settings.sys_root, route.interface)
        }
        return answer(
            NetworksReport(broadcasts=sorted(broadcasts), token_accepted=await may_act(request, settings))
        )

    app = agent_app(settings, demand=_demand)
    app.add_routes([web.post("/wake", wake), web.get("/networks", networks)])
    return app
