"""The two routes that SageMaker calls in a container."""

from aiohttp import web

from kvrelay_router.api.admin import StatusReply, health
from kvrelay_router.api.chat import ChatCompletion, ChatEncoder
from kvrelay_router.api.completions import CompletionEncoder
from kvrelay_router.api.delivery import generate
from kvrelay_router.api.protocol import ReplyEncoder
from kvrelay_router.api.routes import HttpRoute
from kvrelay_router.gateway import Gateway
from kvrelay_router.inputs.bodies import ChatBody, CompletionBody
from kvrelay_router.inputs.decoding import convert_body, parse_body
from kvrelay_router.reply import Reply
from kvrelay_router.served_model import ServedModel


async def ping(request: web.Request, gateway: Gateway) -> web.Response:
    """The same as /health."""
    return await health(request, gateway)


async def post_ping(request: web.Request, gateway: Gateway) -> web.Response:
    """The same as /health."""
    return await health(request, gateway)


async def invoke(request: web.Request, gateway: Gateway) -> web.StreamResponse:
    """Answer a chat, or if the body has a prompt, a completion."""
    return await generate(request, gateway, "cmpl-", _read, _encoder)


def _read(raw: bytes) -> ChatBody | CompletionBody:
    fields = parse_body(raw, ChatBody)
    if isinstance(fields, dict) and fields.get("prompt") is not None:
        return convert_body(fields, CompletionBody)
    return convert_body(fields, ChatBody)


def _encoder(reply: Reply, model: ServedModel) -> ReplyEncoder:
    return (ChatEncoder if isinstance(reply.job.body, ChatBody) else CompletionEncoder)(reply, model)


ROUTES = (
    HttpRoute("GET", "/ping", ping, None, StatusReply, "open"),
    HttpRoute("POST", "/ping", post_ping, None, StatusReply, "open"),
    HttpRoute("POST", "/invocations", invoke, ChatBody, ChatCompletion),
)
