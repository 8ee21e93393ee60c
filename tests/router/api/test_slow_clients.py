"""Clients that send their bodies or read their replies slowly, or never, and drains that wait for them."""

import contextlib
import http.client
import json
import socket
import threading
import time

import grpc
import pytest

import kvrelay
from kvrelay_protos import inference_pb2
from kvrelay_router import limits
from kvrelay_router.fleet import FleetLimits
from testing.servers import wait_until
from tests.router.harness import Router, data_of

COMPLETE = "/v1/completions"
MIB = 1 << 20
SERVICE = "/kvrelay.v1.InferenceService"


def send(router, body, length=None):
    """A client with little room to receive, that has sent `body` of the `length` that it promised."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16384)
    connection.settimeout(60)
    connection.connect(("127.0.0.1", router.config.port))
    head = f"POST {COMPLETE} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection


def reply_of(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response


def ask_for_a_large_reply(router):
    """Far larger than the sockets' buffers, and not streamed."""
    router.fleet.known_limits = FleetLimits(10**6, 10**6)
    router.fleet.script, router.fleet.tokens_per_step = router.encode("x"), 1000
    connection = send(router, json.dumps({"prompt": "a", "max_tokens": 45_000, "logprobs": 20}).encode())
    connection.recv(1, socket.MSG_PEEK)
    return connection


@contextlib.contextmanager
def silent_calls(router, method, count):
    """gRPC calls whose requests never come."""
    ended = threading.Event()
    with grpc.insecure_channel(router.grpc_address) as channel:
        try:
            yield [channel.stream_stream(method)(iter(ended.wait, True)) for _ in range(count)]
        finally:
            ended.set()


@pytest.fixture(scope="module")
def impatient(folder):
    with Router(folder, slow_client_timeout_s=0.5) as router:
        yield router


def test_half_sent_bodies_make_room_for_others(router, monkeypatch):
    budget = router.gateway.receiving
    monkeypatch.setattr(budget, "limit_bytes", 3 * MIB)
    with contextlib.ExitStack() as stack:
        small = stack.enter_context(send(router, b'{"prompt"', 14))
        oldest, *_ = [stack.enter_context(send(router, b" " * MIB, 2 * MIB)) for _ in range(8)]
        assert reply_of(oldest).status == 429
        assert 0 < budget.held_bytes <= 3 * MIB
        assert router.http.post(COMPLETE, content=b" " * MIB + b'{"prompt": "a"}').status_code == 200
        small.sendall(b':"a"}')
        assert reply_of(small).status == 200
    wait_until(lambda: budget.held_bytes == 0, "the bodies to be freed")


def test_a_body_that_stops_times_out(impatient):
    with send(impatient, b"{", 100) as connection:
        response = reply_of(connection)
        assert (response.status, json.load(response)["error"]["code"]) == (408, "request_timeout")


def test_headers_that_never_end_time_out_but_a_kept_connection_stays(impatient):
    with (
        send(impatient, b'{"prompt": "a"}') as kept,
        socket.create_connection(kept.getpeername(), 60) as silent,
    ):
        assert json.load(reply_of(kept))["choices"]
        silent.sendall(b"POST / HTTP/1.1\r\nHost: loc")
        assert silent.recv(1) == b""
        kept.sendall(b"GET /live HTTP/1.1\r\nHost: localhost\r\n\r\n")
        with reply_of(kept) as reply:
            assert reply.status == 200
            reply.read()
        kept.sendall(b"GET /live HTTP/1.1\r\nHost: loc")
        assert kept.recv(1) == b""


def test_a_large_body_cannot_be_kept_alive_by_a_trickle(impatient):
    with send(impatient, b" " * MIB, 2 * MIB) as connection:
        wait_until(lambda: impatient.gateway.receiving.held_bytes, "the body")
        wait_until(lambda: connection.send(b" ") and not impatient.gateway.receiving.held_bytes, "the drop")
        assert reply_of(connection).status == 408


@pytest.mark.parametrize(
    "method",
    [
        f"{SERVICE}/Generate",
        "/grpc.health.v1.Health/Check",
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
    ],
)
def test_a_grpc_request_that_never_comes_times_out(impatient, method):
    with silent_calls(impatient, method, 1) as (call,):
        assert call.code() == grpc.StatusCode.DEADLINE_EXCEEDED


def test_slow_grpc_requests_count_against_the_limit(router, monkeypatch):
    monkeypatch.setattr(limits, "GRPC_ARRIVAL_S", 0.1)
    monkeypatch.setattr(router.gateway.receiving, "limit_bytes", 2 * limits.MAX_BODY_BYTES + MIB)
    with (
        silent_calls(router, f"{SERVICE}/Generate", 5) as calls,
        kvrelay.Client(router.grpc_address) as client,
    ):
        wait_until(lambda: sum(call.done() for call in calls) == 3, "three to be dropped")
        assert {call.code() for call in calls if call.done()} == {grpc.StatusCode.RESOURCE_EXHAUSTED}
        assert client.generate("a").finish_reason == "stop"
    wait_until(lambda: router.gateway.receiving.held_bytes == 0, "the calls to be freed")


@pytest.mark.parametrize(("mib", "code"), [(17, "INVALID_ARGUMENT"), (40, "RESOURCE_EXHAUSTED")])
def test_a_grpc_request_over_the_limit_is_refused(router, mib, code):
    request = inference_pb2.GenerateRequest(prompt="a" * mib * MIB).SerializeToString()
    with grpc.insecure_channel(router.grpc_address) as channel:
        assert channel.unary_stream(f"{SERVICE}/Generate")(request).code().name == code


def test_a_reply_that_is_never_read_is_dropped(impatient):
    with ask_for_a_large_reply(impatient) as connection:
        wait_until(lambda: not impatient.gateway._replies, "the drop")
        assert impatient.gateway.sending.held_bytes == 0
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            reply_of(connection).read()


@pytest.mark.slow
def test_a_reply_that_is_read_slowly_outlasts_the_timeout(folder):
    with Router(folder, slow_client_timeout_s=2) as router, ask_for_a_large_reply(router) as connection:
        response, parts = reply_of(connection), []
        while part := response.read(MIB // 2):
            parts.append(part)
            time.sleep(0.25 * bool(router.gateway.sending.held_bytes))
        assert json.loads(b"".join(parts))["choices"][0]["text"] == "x" * 45_000


def test_unread_replies_make_room_and_a_drain_waits_for_one_that_is_read(folder):
    with Router(folder, drain_timeout_s=None) as router:
        router.gateway.sending.limit_bytes = MIB
        with ask_for_a_large_reply(router) as older, ask_for_a_large_reply(router) as newer:
            with pytest.raises((http.client.IncompleteRead, ConnectionError)):
                reply_of(older).read()
            router.begin_drain()
            time.sleep(0.2)
            assert router.http.get("/health").status_code == 503
            assert json.load(reply_of(newer))["choices"][0]["text"] == "x" * 45_000


def test_a_second_signal_ends_a_drain_with_an_error_in_each_stream(folder):
    with Router(folder, drain_timeout_s=None) as router:
        router.fleet.hold_at = 1
        with router.http.stream("POST", COMPLETE, json={"prompt": "a", "stream": True}) as response:
            router.begin_drain()
            wait_until(lambda: router.http.get("/health").status_code == 503, "the drain")
            assert router.fleet.open
            router.begin_drain()
            assert json.loads(data_of(response.read())[-1])["error"]["code"] == "shutdown"
