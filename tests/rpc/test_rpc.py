import asyncio
import signal
import subprocess
import sys

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from kvrelay_core.errors import StartupError
from kvrelay_core.prompt import Prompt
from kvrelay_core.request import Continuation, Goal, Hint, SamplingParams
from kvrelay_protos import worker_pb2, worker_pb2_grpc
from kvrelay_rpc.addresses import join_address, split_address
from kvrelay_rpc.credentials import ClusterCredentials, secret_metadata
from kvrelay_rpc.server import open_channel, start_server
from kvrelay_rpc.tracing import Tracer
from kvrelay_rpc.wire import decode_continuation, encode_continuation

SERVICE = "kvrelay.v1.WorkerService"


class Drainable(worker_pb2_grpc.WorkerServiceServicer):
    async def Session(self, requests, context):
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "")

    async def Drain(self, request, context):
        return worker_pb2.DrainResponse()


async def serve(host="127.0.0.1", port=0, secret=""):
    def register(server):
        worker_pb2_grpc.add_WorkerServiceServicer_to_server(Drainable(), server)

    return await start_server(host, port, register, [SERVICE], ClusterCredentials(secret))


@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "decode-0.kvrelay.svc"])
def test_addresses_round_trip(host):
    assert split_address(join_address(host, 9000)) == (host, 9000)


@pytest.mark.parametrize("address", ["", "host", ":80", "host:", "::1:80", "h:65536", "h:-1", "http://h:80"])
def test_a_bad_address_is_refused_with_an_example(address):
    with pytest.raises(ValueError, match="HOST:PORT"):
        split_address(address)


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_health_follows_serving_and_reflection_lists_the_service(host):
    async def scenario():
        server = await serve(host)
        async with open_channel(join_address(host, server.port)) as channel:
            check = health_pb2_grpc.HealthStub(channel).Check
            for expected in ("NOT_SERVING", "SERVING"):
                for name in ("", SERVICE):
                    reply = await check(health_pb2.HealthCheckRequest(service=name))
                    assert reply.ServingStatus.Name(reply.status) == expected
                await server.set_serving(True)
            listing = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(
                iter([reflection_pb2.ServerReflectionRequest(list_services="")])
            )
            assert SERVICE in [s.name for s in (await listing.read()).list_services_response.service]
        await server.stop(0)

    asyncio.run(scenario())


def test_a_taken_port_stops_start_up():
    async def scenario():
        server = await serve()
        with pytest.raises(StartupError, match=str(server.port)):
            await serve(port=server.port)
        await server.stop(0)

    asyncio.run(scenario())


def test_only_the_right_secret_is_let_in():
    async def scenario():
        server = await serve(secret="sésame\n")
        async with open_channel(join_address("127.0.0.1", server.port)) as channel:
            drain = worker_pb2_grpc.WorkerServiceStub(channel).Drain
            await drain(worker_pb2.DrainRequest(), metadata=secret_metadata("sésame\n"))
            for wrong in ("", "sesame"):
                with pytest.raises(grpc.aio.AioRpcError) as refusal:
                    await drain(worker_pb2.DrainRequest(), metadata=secret_metadata(wrong))
                assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
        await server.stop(0)

    asyncio.run(scenario())


def test_sigterm_lets_a_process_finish_and_exit_zero():
    program = (
        "from kvrelay_rpc.process import run_process\n"
        "async def main(stop):\n"
        "    print('up', flush=True)\n"
        "    await stop.wait()\n"
        "    print('drained')\n"
        "run_process(main)"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "up\n"
        process.send_signal(signal.SIGTERM)
        assert process.stdout.read() == "drained\n"
        assert process.wait() == 0


@pytest.mark.parametrize("optional", [{}, {"logprobs": 0, "prompt_logprobs": 3, "grammar": "start: /a+/"}])
def test_a_continuation_survives_the_wire(optional):
    params = SamplingParams(9, 2**64 - 1, 0.7, 5, 0.9, 0.1, 0.2, 0.3, 1.1, ((4, -2.5),), 2, (7,), **optional)
    sent = Continuation(
        "r", Prompt([1, 2], "salt"), params, Goal.HAND_OFF, 1, [3], -3, 12, (Hint("h:1", 2),), True
    )
    assert decode_continuation(encode_continuation(sent), params.grammar) == sent


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_a_router_logs_where_an_exception_was_raised_but_not_what_it_quotes(log_format):
    program = (
        "import asyncio, sys\n"
        "from kvrelay_rpc.logs import configure_logging\n"
        "from kvrelay_rpc.process import run_process\n"
        "async def render():\n"
        "    raise ValueError(sys.argv[2]) from KeyError(sys.argv[2])\n"
        "async def main(stop):\n"
        "    await asyncio.wait([asyncio.create_task(render())])\n"
        "configure_logging('router', sys.argv[1])\n"
        "run_process(main)"
    )
    log = subprocess.run(
        [sys.executable, "-c", program, log_format, "zebrafinch"], capture_output=True
    ).stderr
    assert [word in log for word in (b"in render", b"KeyError", b"ValueError", b"zebrafinch")] == [1, 1, 1, 0]


@pytest.mark.parametrize(
    ("variables", "name"),
    [
        ({}, "kvrelay-router"),
        ({"OTEL_SERVICE_NAME": "llm"}, "llm"),
        ({"OTEL_RESOURCE_ATTRIBUTES": "service.name=a"}, "a"),
    ],
)
def test_opentelemetrys_variables_name_the_service(monkeypatch, variables, name):
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    tracer = Tracer("http://127.0.0.1:1", "router")  # it makes no span, so it sends nothing
    tracer.close()
    assert tracer._provider.resource.attributes["service.name"] == name
