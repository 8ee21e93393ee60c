"""The Models API. A reply has both OpenAI's fields and Anthropic's, since they share the route."""

from datetime import UTC, datetime
from typing import Literal

from aiohttp import web
from msgspec import Struct

from kvrelay_router.api.protocol import json_response
from kvrelay_router.api.routes import HttpRoute
from kvrelay_router.gateway import Gateway
from kvrelay_router.inputs.bodies import Body
from kvrelay_router.inputs.jobs import check_model


class ModelCard(Struct, kw_only=True):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int | None  # None until a worker has been seen
    root: str  # the first of the model's names
    parent: None = None
    type: Literal["model"] = "model"
    display_name: str
    created_at: datetime
    max_input_tokens: int | None


class ModelList(Struct):
    object: Literal["list"]
    data: list[ModelCard]
    has_more: bool = False


async def list_models(request: web.Request, gateway: Gateway) -> web.Response:
    """List the served model, under each of its names."""
    model = gateway.backend.model
    cards = [_model_card(name, gateway) for name in (model.name, *model.aliases)]
    return json_response(ModelList("list", cards))


async def get_model(request: web.Request, gateway: Gateway) -> web.Response:
    """Describe the served model."""
    check_model(Body(model=(name := request.match_info["model"])), gateway.backend.model)
    return json_response(_model_card(name, gateway))


def _model_card(name: str, gateway: Gateway) -> ModelCard:
    max_model_len = gateway.backend.max_model_len()
    return ModelCard(
        id=name,
        object="model",
        created=gateway.started_at,
        owned_by="kvrelay",
        max_model_len=max_model_len,
        root=gateway.backend.model.name,
        display_name=name,
        created_at=datetime.fromtimestamp(gateway.started_at, UTC),
        max_input_tokens=max_model_len,
    )


ROUTES = (
    HttpRoute("GET", "/v1/models", list_models, None, ModelList),
    HttpRoute("GET", "/v1/models/{model}", get_model, None, ModelCard),
)
