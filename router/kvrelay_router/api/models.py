"""OpenAI's Models API."""

from typing import Literal

from aiohttp import web
from msgspec import Struct

from kvrelay_router.api.protocol import json_response
from kvrelay_router.api.routes import HttpRoute
from kvrelay_router.gateway import Gateway
from kvrelay_router.inputs.bodies import Body
from kvrelay_router.inputs.jobs import check_model


class ModelCard(Struct):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int | None  # None until a worker has been seen


class ModelList(Struct):
    object: Literal["list"]
    data: list[ModelCard]


async def list_models(request: web.Request, gateway: Gateway) -> web.Response:
    """List the one served model."""
    return json_response(ModelList("list", [_model_card(gateway)]))


async def get_model(request: web.Request, gateway: Gateway) -> web.Response:
    """Describe the served model."""
    check_model(Body(model=request.match_info["model"]), gateway.backend.model)
    return json_response(_model_card(gateway))


def _model_card(gateway: Gateway) -> ModelCard:
    return ModelCard(
        gateway.backend.model.name, "model", gateway.started_at, "kvrelay", gateway.backend.max_model_len()
    )


ROUTES = (
    HttpRoute("GET", "/v1/models", list_models, None, ModelList),
    HttpRoute("GET", "/v1/models/{model}", get_model, None, ModelCard),
)
