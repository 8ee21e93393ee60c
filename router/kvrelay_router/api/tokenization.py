"""vLLM's /tokenize and /detokenize."""

from aiohttp import web
from msgspec import Struct

from kvrelay_router.api.delivery import read_body
from kvrelay_router.api.protocol import json_response, token_name
from kvrelay_router.api.routes import HttpRoute
from kvrelay_router.gateway import Gateway
from kvrelay_router.inputs import tokenizing
from kvrelay_router.inputs.bodies import DetokenizeBody, TokenizeBody
from kvrelay_router.inputs.decoding import decode_body


class Tokenized(Struct):
    tokens: list[int]
    count: int
    max_model_len: int | None
    token_strs: list[str] | None


class Detokenized(Struct):
    prompt: str


async def tokenize(request: web.Request, gateway: Gateway) -> web.Response:
    """Turn a prompt or a conversation into token ids."""
    raw, model, max_model_len = (
        await read_body(request, gateway),
        gateway.backend.model,
        gateway.backend.max_model_len(),
    )

    def work() -> web.Response:
        body = decode_body(raw, TokenizeBody)
        ids, vocabulary = tokenizing.tokenize(body, model), model.tokenizer.vocabulary
        names = [token_name(token_id, vocabulary) for token_id in ids] if body.return_token_strs else None
        return json_response(Tokenized(ids, len(ids), max_model_len, names))

    return await gateway.intake(work, len(raw))


async def detokenize(request: web.Request, gateway: Gateway) -> web.Response:
    """Turn token ids into text."""
    raw = await read_body(request, gateway)
    text = await gateway.intake(
        lambda: tokenizing.detokenize(decode_body(raw, DetokenizeBody), gateway.backend.model), len(raw)
    )
    return json_response(Detokenized(text))


ROUTES = (
    HttpRoute("POST", "/tokenize", tokenize, TokenizeBody, Tokenized),
    HttpRoute("POST", "/detokenize", detokenize, DetokenizeBody, Detokenized),
)
