"""The public gRPC service."""

import asyncio
import contextlib
import functools
import logging
import uuid
from collections.abc import AsyncIterator
from typing import Any

import grpc

from kvrelay_protos import inference_pb2 as pb
from kvrelay_protos import inference_pb2_grpc
from kvrelay_router import limits, metrics
from kvrelay_router.api.grpc.requests import generate_body, tokenize_body
from kvrelay_router.api.grpc.resume import (
    ChoiceSender,
    check_resumed,
    job_digest,
    require_same_model,
    resumed_logs,
)
from kvrelay_router.errors import RequestError, internal_error
from kvrelay_router.gateway import Gateway
from kvrelay_router.inputs.bodies import DetokenizeBody
from kvrelay_router.inputs.jobs import Job, make_job
from kvrelay_router.inputs.sampling import Room
from kvrelay_router.inputs.tokenizing import detokenize, tokenize
from kvrelay_router.outputs.output_processor import Delta
from kvrelay_router.reply import Reply
from kvrelay_router.request import ChoiceLog

logger = logging.getLogger(__name__)

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["InferenceService"].full_name
_STATUS_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    409: grpc.StatusCode.FAILED_PRECONDITION,
    413: grpc.StatusCode.INVALID_ARGUMENT,
    422: grpc.StatusCode.INVALID_ARGUMENT,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
}
_CONFIRM_AFTER_S = 0.25  # an answer that comes sooner carries the headers at no cost
_MAX_DETAILS_CHARS = 1000  # they travel in a header, and clients refuse large ones


class InferenceService(inference_pb2_grpc.InferenceServiceServicer):
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._model = gateway.backend.model

    def register(self, server: grpc.aio.Server) -> None:
        inference_pb2_grpc.add_InferenceServiceServicer_to_server(self, server)

    async def Generate(self, request: pb.GenerateRequest, context: Any) -> None:  # type: ignore[override]
        async with self._call(request, context) as size_bytes:
            if len(request.request_id) > limits.MAX_LABEL_CHARS:
                message = f"request_id is longer than {limits.MAX_LABEL_CHARS} characters."
                raise RequestError(400, message, param="request_id")
            logs, digest = resumed_logs(request), ""
            # The first release's digest says nothing of the weights. Such a stream is generated again from
            # its start, and continues only if the tokens that were delivered come again.
            starts_over = request.model_digest == self._gateway.config.model.digest
            kept_logs = [ChoiceLog() for _ in logs] if starts_over else logs

            def prepare(room: Room) -> Job:
                nonlocal digest
                job = make_job(
                    request.request_id or uuid.uuid4().hex,
                    tenant.scoped(generate_body(request)),
                    self._model,
                    room,
                )
                digest = job_digest(job, self._gateway.config.model.digest)
                if logs and request.model_digest and not starts_over:
                    require_same_model(job, digest, request.model_digest)
                if logs:
                    check_resumed(logs, job, self._model)
                return job

            headers = dict(context.invocation_metadata() or ())
            tenant = self._gateway.tenants.authenticate(headers)
            async with (
                self._gateway.trace(f"{SERVICE_NAME}/Generate", headers) as trace,
                self._gateway.reply(prepare, size_bytes, kept_logs, trace=trace) as reply,
            ):
                await self._send(reply, request, digest, context)

    async def Tokenize(self, request: pb.TokenizeRequest, context: Any) -> pb.TokenizeResponse:
        async with self._call(request, context) as size_bytes:
            return await self._gateway.intake(
                lambda: pb.TokenizeResponse(token_ids=tokenize(tokenize_body(request), self._model)),
                size_bytes,
            )

    async def Detokenize(self, request: pb.DetokenizeRequest, context: Any) -> pb.DetokenizeResponse:
        async with self._call(request, context) as size_bytes:
            text = await self._gateway.intake(
                lambda: detokenize(DetokenizeBody(tokens=list(request.token_ids)), self._model), size_bytes
            )
            return pb.DetokenizeResponse(text=text)

    async def GetModel(self, request: pb.GetModelRequest, context: Any) -> pb.GetModelResponse:
        async with self._call(request, context):
            return pb.GetModelResponse(
                name=self._model.name, max_model_len=self._gateway.backend.room().max_model_len
            )

    async def _send(self, reply: Reply, request: pb.GenerateRequest, digest: str, context: Any) -> None:
        delivered = request.resume or [pb.Delivered()] * reply.num_choices
        senders = [ChoiceSender(reply, index, entry) for index, entry in enumerate(delivered)]
        news = asyncio.Event()
        reply.on_update = news.set
        response, is_first, is_confirmed = pb.GenerateResponse(), True, False
        while not reply.ended:
            news.clear()
            deltas = reply.take()
            render = functools.partial(_add_choices, response, senders, deltas)
            if reply.scores_prompts and any(delta.is_first for delta in deltas):
                await self._gateway.off_loop(render, reply.logprob_bytes())
            else:
                render()
            if reply.ended and not reply.error:
                usage = reply.usage()
                response.usage.prompt_tokens = usage.prompt_tokens
                response.usage.completion_tokens = usage.completion_tokens
                response.usage.cached_tokens = usage.cached_tokens
            if response.choices or response.HasField("usage"):
                if is_first:  # only now is it known which workers answer
                    fingerprint = max(state.fingerprint for state in reply.job.requests)
                    response.model_digest = f"{digest}:{fingerprint}"
                await write_message(response, context, self._gateway)
                response, is_first = pb.GenerateResponse(), False
            if is_first and not (is_confirmed or reply.behind or reply.ended):
                is_confirmed = await _confirm_if_slow(news, context)
            await (asyncio.sleep(0) if reply.behind or reply.ended else news.wait())
        if reply.error:
            raise reply.error

    @contextlib.asynccontextmanager
    async def _call(self, request: Any, context: Any) -> AsyncIterator[int]:
        """Checks the size, which it yields, and turns errors into statuses."""
        try:
            if (size_bytes := request.ByteSize()) > limits.MAX_BODY_BYTES:
                message = f"The request is larger than {limits.MAX_BODY_BYTES} bytes. Send less at once."
                raise RequestError(413, message)
            yield size_bytes
            return
        except RequestError as refusal:
            error = refusal
        except grpc.aio.BaseError:  # the client has gone
            raise
        except Exception:
            logger.exception("A gRPC call failed.")
            error = internal_error()
        await abort_call(context, error)


async def _confirm_if_slow(news: asyncio.Event, context: Any) -> bool:
    """Tells a client that has to wait that its request was admitted, and so has done this router no harm."""
    try:
        async with asyncio.timeout(_CONFIRM_AFTER_S):
            await news.wait()
    except TimeoutError:
        await context.send_initial_metadata((("kvrelay-admitted", "1"),))
        return True
    return False


async def write_message(response: Any, context: Any, gateway: Gateway) -> None:
    """Tokens that arrive while a client is slow to read wait in the log, and then go in one message."""
    try:
        async with gateway.sending.hold(response.ByteSize()):
            await context.write(response)
    except TimeoutError:
        # Not a status: that would queue behind what the client is not reading.
        raise asyncio.CancelledError from None


async def abort_call(context: Any, error: RequestError) -> None:
    metrics.ERRORS.labels(error.status).inc()
    labels = {"kvrelay-code": error.code or str(error.status), "kvrelay-param": error.param}
    await context.abort(
        _STATUS_CODES.get(error.status, grpc.StatusCode.INTERNAL),
        error.message[:_MAX_DETAILS_CHARS],
        tuple((key, value) for key, value in labels.items() if value and value.isascii()),
    )


def _add_choices(response: pb.GenerateResponse, senders: list[ChoiceSender], deltas: list[Delta]) -> None:
    response.choices.extend(filter(None, (senders[delta.index].message(delta) for delta in deltas)))
