"""A metered power strip for the simulated machines, which answers over HTTP on loopback."""

import asyncio

from aiohttp import web

from cba_sandbox.api import Json
from cba_sandbox.processes import LOOPBACK
from cba_sandbox.rack import Rack
from cba_shared.listener import listening


async def metered_profile(rack: Rack) -> Json:
    """Serves each machine's draw for as long as the rack runs. Returns the power profile that reads it."""

    async def reading(request: web.Request) -> web.Response:
        if (machine := rack.machines.get(request.match_info["name"])) is None:
            raise web.HTTPNotFound
        return web.json_response({"watts": machine.watts})

    async def serve() -> None:
        async with listening(app, LOOPBACK, 0, stop_grace_s=0.1) as bound:
            port.set_result(bound[0][1])
            await asyncio.Event().wait()

    app, port = web.Application(), asyncio.Future[int]()
    app.router.add_get("/outlets/{name}", reading)
    rack.tasks.spawn(serve())
    url = f"http://{LOOPBACK}:{await port}/outlets/{{node}}"
    return {"name": "metered", "meter": {"driver": "http", "url": url, "wattsPath": "watts"}}
