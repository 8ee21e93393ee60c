"""A request that ends routers is not carried to all of them. Routers that are merely down do not count."""

import asyncio
import contextlib
import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import kvrelay
from kvrelay_cli.supervisor.ports import reserve_port
from kvrelay_protos import inference_pb2 as pb
from kvrelay_protos import inference_pb2_grpc

PROCESSES = multiprocessing.get_context("spawn")


class FragileRouter(inference_pb2_grpc.InferenceServiceServicer):
    def __init__(self, is_doomed):
        self.is_doomed = is_doomed

    def GetModel(self, request, context):
        return pb.GetModelResponse(name="fragile")

    def Generate(self, request, context):
        if request.prompt == "poison":
            os._exit(1)
        if request.prompt == "queued" and self.is_doomed:
            context.send_initial_metadata((("kvrelay-admitted", "1"),))
            time.sleep(0.2)
            os._exit(1)
        choice = pb.ChoiceDelta(text="fine", finish_reason=pb.FINISH_REASON_STOP)
        yield pb.GenerateResponse(choices=[choice], usage={"completion_tokens": 1})


def run_router(ports, is_doomed):
    server = grpc.server(ThreadPoolExecutor(2))
    inference_pb2_grpc.add_InferenceServiceServicer_to_server(FragileRouter(is_doomed), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    ports.put(port)
    server.wait_for_termination()


@pytest.fixture
def addresses():
    """Three routers, each after two addresses at which nothing listens."""
    with contextlib.ExitStack() as stack:
        queues = [PROCESSES.Queue() for _ in range(3)]
        for ports in queues:
            process = PROCESSES.Process(target=run_router, args=(ports, ports is not queues[-1]))
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        yield [
            f"127.0.0.1:{port}"
            for ports in queues
            for port in (*(reserve_port("127.0.0.1", stack) for _ in range(2)), ports.get(timeout=120))
        ]


@pytest.fixture(params=["sync", "async"])
def ask(request, addresses):
    async def ask_async(prompt):
        async with kvrelay.AsyncClient(addresses) as client:
            return await client.generate(prompt)

    def ask(prompt):
        with kvrelay.Client(addresses) as client:
            return asyncio.run(ask_async(prompt)) if request.param == "async" else client.generate(prompt)

    return ask


def test_a_request_that_ends_two_routers_goes_to_no_third(addresses, ask):
    with pytest.raises(kvrelay.UnavailableError, match=addresses[5]) as caught:
        ask("poison")
    assert caught.value.code == "request_breaks_routers"
    assert ask("plain").text == "fine"


def test_an_admitted_request_outlives_two_routers_that_die_before_its_first_token(ask):
    assert ask("queued").text == "fine"
