"""The HTTP endpoints."""

import functools
import time
import uuid
from collections.abc import Callable
from typing import Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from kvrelay_router import limits
from kvrelay_router.api import shapes
from kvrelay_router.api.access import Access, error_response, json_response
from kvrelay_router.api.chat import ChatEncoder
from kvrelay_router.api.completions import CompletionEncoder
from kvrelay_router.api.delivery import EventStream, collect
from kvrelay_router.api.encoder import Encoder
from kvrelay_router.api.logprobs import token_name
from kvrelay_router.api.openapi import Endpoint, openapi_document
from kvrelay_router.api.responses import ResponseEncoder
from kvrelay_router.api.status.routes import add_status_routes
from kvrelay_router.errors import RequestError
from kvrelay_router.gateway import Gateway
from kvrelay_router.inputs.bodies import Body, ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from kvrelay_router.inputs.decoding import decode_body
from kvrelay_router.inputs.jobs import Job, check_model, make_job
from kvrelay_router.inputs.responses import ResponsesBody, as_chat
from kvrelay_router.inputs.sampling import Room
from kvrelay_router.inputs.tokenizing import detokenize, tokenize
from kvrelay_router.reply import Reply
from kvrelay_router.served_model import ServedModel


def make_app(gateway: Gateway) -> web.Application:
    app = web.Application(client_max_size=limits.MAX_BODY_BYTES + 1)
    Access(gateway).install(app)
    for endpoint in _Handlers(gateway).endpoints:
        # A model's name may have slashes in it.
        app.router.add_route(
            endpoint.method, endpoint.path.replace("{model}", "{model:.+}"), endpoint.handler
        )
    add_status_routes(app, gateway)
    return app


class _Handlers:
    """Each handler's docstring is its summary in the OpenAPI document."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._model = gateway.model
        self._started = int(time.time())
        self.endpoints = (
            Endpoint("POST", "/v1/chat/completions", self.chat, ChatBody, shapes.ChatCompletion),
            Endpoint("POST", "/v1/completions", self.complete, CompletionBody, shapes.Completion),
            Endpoint("POST", "/v1/responses", self.respond, ResponsesBody, dict[str, Any]),
            Endpoint("GET", "/v1/models", self.list_models, None, shapes.ModelList),
            Endpoint("GET", "/v1/models/{model}", self.get_model, None, shapes.Model),
            Endpoint("POST", "/tokenize", self.tokenize, TokenizeBody, shapes.Tokenized),
            Endpoint("POST", "/detokenize", self.detokenize, DetokenizeBody, shapes.Detokenized),
            Endpoint("GET", "/health", self.health, None, shapes.Status),
            Endpoint("GET", "/live", self.live, None, shapes.Status),
            Endpoint("GET", "/metrics", self.metrics, None, None),
            Endpoint("GET", "/openapi.json", self.openapi, None, dict[str, Any]),
            Endpoint("GET", "/admin/workers", self.workers, None, shapes.Workers),
            Endpoint("POST", "/admin/clear_cache", self.clear_cache, None, shapes.Status),
        )

    async def chat(self, request: web.Request) -> web.StreamResponse:
        """Answer a conversation."""
        return await self._generate(request, "chatcmpl-", lambda raw: decode_body(raw, ChatBody), ChatEncoder)

    async def complete(self, request: web.Request) -> web.StreamResponse:
        """Continue one prompt or several."""
        read = functools.partial(decode_body, kind=CompletionBody)
        return await self._generate(request, "cmpl-", read, CompletionEncoder)

    async def respond(self, request: web.Request) -> web.StreamResponse:
        """Answer in the shape of OpenAI's Responses API. Nothing is stored."""
        body: ResponsesBody

        def read(raw: bytes) -> ChatBody:
            nonlocal body
            body = decode_body(raw, ResponsesBody)
            return as_chat(body)

        return await self._generate(
            request, "resp_", read, lambda reply, model: ResponseEncoder(reply, model, body)
        )

    async def list_models(self, request: web.Request) -> web.Response:
        """List the one served model."""
        return json_response(shapes.ModelList("list", [self._describe_model()]))

    async def get_model(self, request: web.Request) -> web.Response:
        """Describe the served model."""
        check_model(Body(model=request.match_info["model"]), self._model)
        return json_response(self._describe_model())

    async def tokenize(self, request: web.Request) -> web.Response:
        """Turn a prompt or a conversation into token ids."""
        raw, max_model_len = await _read(request), self._describe_model().max_model_len

        def work() -> web.Response:
            body = decode_body(raw, TokenizeBody)
            ids, vocabulary = tokenize(body, self._model), self._model.tokenizer.vocabulary
            names = [token_name(token_id, vocabulary) for token_id in ids] if body.return_token_strs else None
            return json_response(shapes.Tokenized(ids, len(ids), max_model_len, names))

        return await self._gateway.intake(work, len(raw))

    async def detokenize(self, request: web.Request) -> web.Response:
        """Turn token ids into text."""
        raw = await _read(request)
        text = await self._gateway.intake(
            lambda: detokenize(decode_body(raw, DetokenizeBody), self._model), len(raw)
        )
        return json_response(shapes.Detokenized(text))

    async def health(self, request: web.Request) -> web.Response:
        """200 if a request can be served now, and otherwise 503 with the reason."""
        if problem := self._gateway.problem():
            return error_response(RequestError(503, problem, code="not_ready"))
        return json_response(shapes.Status("ok"))

    async def live(self, request: web.Request) -> web.Response:
        """200 while the router's event loop runs, with or without workers."""
        return json_response(shapes.Status("ok"))

    async def metrics(self, request: web.Request) -> web.Response:
        """Prometheus metrics."""
        return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def openapi(self, request: web.Request) -> web.Response:
        """This document."""
        return json_response(await self._gateway.off_loop(lambda: openapi_document(self.endpoints), 0))

    async def workers(self, request: web.Request) -> web.Response:
        """Describe each worker's lanes."""
        return json_response(shapes.Workers(self._gateway.fleet.workers()))

    async def clear_cache(self, request: web.Request) -> web.Response:
        """Make every worker drop its cached KV."""
        await self._gateway.fleet.clear_cache()
        return json_response(shapes.Status("ok"))

    async def _generate(
        self,
        request: web.Request,
        id_prefix: str,
        read: Callable[[bytes], ChatBody | CompletionBody],
        make_encoder: Callable[[Reply, ServedModel], Encoder],
    ) -> web.StreamResponse:
        gateway, raw, job_id = self._gateway, await _read(request), id_prefix + uuid.uuid4().hex

        def prepare(room: Room) -> Job:
            return make_job(job_id, read(raw), self._model, room)

        async with (
            gateway.trace(f"POST {request.path}", request.headers) as trace,
            gateway.reply(prepare, len(raw), trace=trace) as reply,
        ):
            encoder = make_encoder(reply, self._model)
            if reply.job.body.stream:
                return await EventStream(request, reply, encoder, gateway).run()
            choices = await collect(reply)
            if size_bytes := reply.logprob_bytes():
                response = await gateway.off_loop(lambda: json_response(encoder.whole(choices)), size_bytes)
            else:
                response = json_response(encoder.whole(choices))
            response.headers["X-Request-Id"] = job_id
            return response

    def _describe_model(self) -> shapes.Model:
        known = self._gateway.fleet.limits()
        return shapes.Model(
            self._model.name, "model", self._started, "kvrelay", known.max_model_len if known else None
        )


async def _read(request: web.Request) -> bytes:
    if (request.content_length or 0) > limits.MAX_BODY_BYTES:
        raise web.HTTPRequestEntityTooLarge(limits.MAX_BODY_BYTES, request.content_length or 0)
    return await request.read()
