"""The metrics agent's settings and route."""

from aiohttp import web
from pydantic import Field

from cba_metrics_agent.load import read_load
from cba_shared.refusal import Refusal
from cba_shared.settings import PORT_HELP, AgentSettings, Port
from cba_shared.web import agent_app, answer


class Settings(AgentSettings):
    port: Port = Field(default=9100, description=PORT_HELP)


def create_app(settings: Settings) -> web.Application:
    async def load(_: web.Request) -> web.Response:
        try:
            return answer(read_load(settings.proc_root))
        except (OSError, ValueError) as error:
            raise Refusal(503, f"cannot read the load: {error}") from None

    app = agent_app(settings)
    app.router.add_get("/load", load)
    return app
