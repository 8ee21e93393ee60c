"""The OpenAPI document, made from the types that validate requests and encode replies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from aiohttp.typedefs import Handler

from kvrelay_router.api.access import OPEN_PATHS
from kvrelay_router.api.shapes import ErrorReply
from kvrelay_router.inputs.bodies import Body, SamplingBody


@dataclass(frozen=True, slots=True)
class Endpoint:
    method: str
    path: str
    handler: Handler
    body: type[Body] | None
    reply: Any  # a type; None is plain text


def openapi_document(endpoints: Sequence[Endpoint]) -> dict[str, Any]:
    types = list(dict.fromkeys([ErrorReply, *(t for e in endpoints for t in (e.body, e.reply) if t)]))
    schemas, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    content = {
        kind: {"application/json": {"schema": schema}} for kind, schema in zip(types, schemas, strict=True)
    }
    text = {"schema": {"type": "string"}}
    paths = {}
    for endpoint in endpoints:
        success = dict(content[endpoint.reply]) if endpoint.reply else {"text/plain": text}
        if endpoint.body and issubclass(endpoint.body, SamplingBody):
            success["text/event-stream"] = {}
        operation: dict[str, Any] = {
            "operationId": endpoint.handler.__name__,
            "summary": endpoint.handler.__doc__,
            "security": [] if endpoint.path in OPEN_PATHS else [{"key": []}, {}],
            "responses": {
                "200": {"description": "Success.", "content": success},
                "default": {"description": "An error.", "content": content[ErrorReply]},
            },
        }
        if endpoint.body:
            operation["requestBody"] = {"required": True, "content": content[endpoint.body]}
        if "{model}" in endpoint.path:
            operation["parameters"] = [{"name": "model", "in": "path", "required": True, **text}]
        paths[endpoint.path] = {endpoint.method.lower(): operation}
    return {
        "openapi": "3.1.0",
        "info": {"title": "kvrelay", "version": "1"},
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }
