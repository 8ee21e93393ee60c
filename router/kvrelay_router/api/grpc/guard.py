"""Checks a gRPC call's key before its request is read, and limits how long its messages may be in transit."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc

from kvrelay_router import limits
from kvrelay_router.api.grpc.service import SERVICE_NAME, abort_call, write_message
from kvrelay_router.buffers import incomplete_body
from kvrelay_router.errors import RequestError
from kvrelay_router.gateway import Gateway

# gRPC itself refuses a larger message. One that is only somewhat too large gets our own, clearer error.
MAX_REQUEST_BYTES = 2 * limits.MAX_BODY_BYTES


class CallGuard(grpc.aio.ServerInterceptor):
    """Serves every method as a stream, since gRPC waits without limit for a unary method's messages."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], call: grpc.HandlerCallDetails
    ) -> Any:
        if (method := await continuation(call)) is None:
            return None

        async def serve(_: object, context: Any) -> None:
            try:
                if call.method.startswith(f"/{SERVICE_NAME}/"):
                    self._gateway.tenants.authenticate(dict(context.invocation_metadata() or ()))
                await self._serve(method, context)
            except RequestError as error:
                await abort_call(context, error)

        return grpc.stream_stream_rpc_method_handler(
            serve, method.request_deserializer, method.response_serializer
        )

    async def _serve(self, method: Any, context: Any) -> None:
        if method.stream_stream:  # reflection
            async for response in method.stream_stream(self._read_all(context), context):
                await write_message(response, context, self._gateway)
        elif (request := await self._read(context)) is grpc.aio.EOF:
            raise RequestError(400, f"The call has no request of at most {limits.MAX_BODY_BYTES} bytes.")
        elif method.unary_stream:
            await method.unary_stream(request, context)
        else:
            await write_message(await method.unary_unary(request, context), context, self._gateway)

    async def _read_all(self, context: Any) -> AsyncIterator[Any]:
        while (request := await self._read(context)) is not grpc.aio.EOF:
            yield request

    async def _read(self, context: Any) -> Any:
        budget = self._gateway.receiving
        try:
            async with budget.hold() as buffer:
                charge = asyncio.get_running_loop().call_later(
                    limits.GRPC_ARRIVAL_S, budget.resize, buffer, limits.MAX_BODY_BYTES
                )
                try:
                    return await context.read()
                finally:
                    charge.cancel()
        except TimeoutError as cause:
            raise incomplete_body(cause) from None
