"""The routes for operators: probes, metrics and /admin."""

from typing import Any, Literal

from aiohttp import web
from msgspec import Struct
from prometheus_client import CONTENT_TYPE_LATEST, REGISTRY, generate_latest

from kvrelay_router.api.protocol import error_response, json_response
from kvrelay_router.api.routes import HttpRoute
from kvrelay_router.errors import RequestError
from kvrelay_router.exposition import FleetCollector, MergedCollector
from kvrelay_router.gateway import Gateway


class StatusReply(Struct):
    status: Literal["ok"]


class WorkerList(Struct):
    workers: list[dict[str, Any]]


async def health(request: web.Request, gateway: Gateway) -> web.Response:
    """200 if a request can be served now, and otherwise 503 with the reason."""
    if problem := gateway.problem():
        return error_response(RequestError(503, problem, code="not_ready"))
    return json_response(StatusReply("ok"))


async def live(request: web.Request, gateway: Gateway) -> web.Response:
    """200 while the router's event loop runs, with or without workers."""
    return json_response(StatusReply("ok"))


async def metrics(request: web.Request, gateway: Gateway) -> web.Response:
    """Prometheus metrics."""
    body = generate_latest(MergedCollector([REGISTRY, FleetCollector(gateway.backend, gateway.accounting)]))
    return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})


async def workers(request: web.Request, gateway: Gateway) -> web.Response:
    """Describe each worker's lanes."""
    return json_response(WorkerList(gateway.backend.fleet.workers()))


async def clear_cache(request: web.Request, gateway: Gateway) -> web.Response:
    """Make every worker drop its cached KV."""
    await gateway.backend.fleet.clear_cache()
    return json_response(StatusReply("ok"))


ROUTES = (
    HttpRoute("GET", "/health", health, None, StatusReply, "open"),
    HttpRoute("GET", "/live", live, None, StatusReply, "open"),
    HttpRoute("GET", "/metrics", metrics, None, None, "open"),
    HttpRoute("GET", "/admin/workers", workers, None, WorkerList, "admin"),
    HttpRoute("POST", "/admin/clear_cache", clear_cache, None, StatusReply, "admin"),
)
