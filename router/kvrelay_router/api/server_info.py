"""vLLM's /version and /load."""

import importlib.metadata

from aiohttp import web
from msgspec import Struct

from kvrelay_router.api.protocol import json_response
from kvrelay_router.api.routes import HttpRoute
from kvrelay_router.gateway import Gateway


class Version(Struct):
    version: str


class Load(Struct):
    server_load: int


async def version(request: web.Request, gateway: Gateway) -> web.Response:
    """kvrelay's version."""
    found = await gateway.intake.off_loop(lambda: importlib.metadata.version("kvrelay"), 0)
    return json_response(Version(found))


async def load(request: web.Request, gateway: Gateway) -> web.Response:
    """How many requests for tokens are waiting or running on this router."""
    return json_response(Load(gateway.num_replies))


ROUTES = (
    HttpRoute("GET", "/version", version, None, Version, "open"),
    HttpRoute("GET", "/load", load, None, Load),
)
