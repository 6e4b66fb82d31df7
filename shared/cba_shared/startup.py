"""An agent as a process: flags, logging, serving, and a clean stop."""

import argparse
import asyncio
import json
import logging
import signal
import sys
from collections.abc import Callable
from datetime import UTC, datetime
from typing import TypeVar

import uvloop
from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError
from pydantic import ValidationError

from cba_shared import version
from cba_shared.listener import listening
from cba_shared.settings import AgentSettings, GuardedSettings, causes

Settings = TypeVar("Settings", bound=AgentSettings)
log = logging.getLogger(__name__)

# A shutdown sends the agent SIGTERM, and its caller is still owed the answer.
STOP_GRACE_S = 12


def run_agent(
    name: str, summary: str, settings_type: type[Settings], create_app: Callable[[Settings], web.Application]
) -> None:
    settings = _read_settings(name, summary, settings_type)
    handler = logging.StreamHandler()
    readable = logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    handler.setFormatter(readable if sys.stderr.isatty() else _JsonFormatter())
    handler.addFilter(_hide_malformed_request)
    logging.basicConfig(level=settings.log_level.upper(), handlers=[handler])
    if isinstance(settings, GuardedSettings) and not (settings.current_token() or settings.orders_from):
        log.warning("running without a token: anyone who reaches this port can act")
    try:
        uvloop.run(_serve(create_app(settings), settings))
    except (OSError, UnicodeError) as error:
        sys.exit(f"{name}: cannot listen on {settings.host or '*'}:{settings.port}: {error}")


def _flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def _read_settings(name: str, summary: str, settings_type: type[Settings]) -> Settings:
    parser = argparse.ArgumentParser(
        prog=name,
        description=summary,
        epilog="Each setting can also come from the variable in brackets. A flag wins.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"{name} {version()}")
    for field, info in settings_type.model_fields.items():
        default = f" (default: {info.default})" if info.default else ""
        text = f"{info.description}{default} [CBA_{field.upper()}]"
        if info.annotation is bool:
            parser.add_argument(_flag(field), help=text, nargs="?", const=True, metavar="BOOL")
        else:
            parser.add_argument(_flag(field), help=text)
    try:
        return settings_type(**vars(parser.parse_args()))
    except ValidationError as error:
        lines = (
            f"{name}: {_flag(field)} or CBA_{field.upper()}: {cause}\n" if field else f"{name}: {cause}\n"
            for field, cause in causes(error)
        )
        parser.exit(2, "".join(lines))


async def _serve(app: web.Application, settings: AgentSettings) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with listening(app, settings.host, settings.port, STOP_GRACE_S) as addresses:
        for address in addresses:
            log.info("listening on %s port %d", *address)
        await stop.wait()
    log.info("stopped")


def _hide_malformed_request(record: logging.LogRecord) -> bool:
    """aiohttp's traceback quotes the line at fault, which is the token's when that has a stray line end."""
    if record.exc_info and isinstance(record.exc_info[1], HttpProcessingError):
        record.msg, record.exc_info = f"{record.msg}: not valid HTTP", None
    return True


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        timestamp = datetime.fromtimestamp(record.created, UTC).isoformat()
        return json.dumps(
            {"timestamp": timestamp, "level": record.levelname.lower(), "event": super().format(record)}
        )
