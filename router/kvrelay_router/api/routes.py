"""How an API declares its routes, and the OpenAPI document that is made from them."""

import re
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import msgspec
from aiohttp import web

from kvrelay_router.api.protocol import ErrorReply
from kvrelay_router.gateway import Gateway
from kvrelay_router.inputs.bodies import Body, SamplingBody


class RouteHandler(Protocol):
    """A function that answers a route. Its name and docstring are the OpenAPI operation's id and summary."""

    __name__: str

    def __call__(self, request: web.Request, gateway: Gateway) -> Awaitable[web.StreamResponse]: ...


@dataclass(frozen=True, slots=True)
class HttpRoute:
    method: str
    path: str
    handler: RouteHandler
    body: type[Body] | None
    reply: Any  # a type; None is plain text
    access: Literal["open", "client", "admin"] = "client"  # which key it needs
    error: type = ErrorReply


def openapi_document(routes: Sequence[HttpRoute]) -> dict[str, Any]:
    types = list(dict.fromkeys(t for r in routes for t in (r.error, r.body, r.reply) if t))
    schemas, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    content = {
        kind: {"application/json": {"schema": schema}} for kind, schema in zip(types, schemas, strict=True)
    }
    text = {"schema": {"type": "string"}}
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        success = dict(content[route.reply]) if route.reply else {"text/plain": text}
        if route.body and issubclass(route.body, SamplingBody):
            success["text/event-stream"] = {}
        operation: dict[str, Any] = {
            "operationId": route.handler.__name__,
            "summary": route.handler.__doc__,
            "security": [] if route.access == "open" else [{"key": []}, {}],
            "responses": {
                "200": {"description": "Success.", "content": success},
                "default": {"description": "An error.", "content": content[route.error]},
            },
        }
        if route.body:
            operation["requestBody"] = {"required": True, "content": content[route.body]}
        if names := re.findall(r"{(\w+)}", route.path):
            operation["parameters"] = [
                {"name": name, "in": "path", "required": True, **text} for name in names
            ]
        paths.setdefault(route.path, {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "kvrelay", "version": "1"},
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }
