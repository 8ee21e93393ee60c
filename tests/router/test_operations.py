"""Keys, limits, slow and vanished clients, failures and drains."""

import dataclasses
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client import REGISTRY

import kvrelay
from kvrelay_core.errors import StartupError
from kvrelay_router import limits
from kvrelay_router.api.completions import CompletionEncoder
from kvrelay_router.errors import RequestError
from kvrelay_router.fleet import FleetLimits
from kvrelay_router.served_model import load_served_model
from testing.servers import is_listening, wait_until
from tests.router.harness import Router, data_of

COMPLETE = "/v1/completions"
STREAM = {"prompt": "a", "stream": True}
NO_WORKER = RequestError(503, "No worker came.", code="no_worker")


def connect(router, body, version="1.1"):
    """A raw client that has sent its request, with little room to receive."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(120)
    connection.connect(("127.0.0.1", router.config.port))
    text = json.dumps(body)
    head = f"POST {COMPLETE} HTTP/{version}\r\nHost: localhost\r\nContent-Length: {len(text)}\r\n\r\n"
    connection.sendall((head + text).encode())
    return connection


def test_keys(folder):
    with Router(folder, api_keys=("user",), admin_key="admin") as router:

        def statuses(key):
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            paths = ("/health", "/metrics", "/v1/models", "/admin/workers")
            return [router.http.get(path, headers=headers).status_code for path in paths]

        assert statuses(None) == statuses("wrong") == [200, 200, 401, 401]
        assert statuses("user") == [200, 200, 200, 401]
        assert statuses("admin") == [200, 200, 401, 200]
        for path in (COMPLETE, "/tokenize", "/admin/clear_cache"):
            assert router.refusal(path, 401, prompt="a")["code"] == "invalid_api_key"


def test_without_a_key_admin_is_for_this_machine_only(router):
    for header in ("Origin", "X-Forwarded-For", "X-Forwarded-Proto", "Host"):
        assert router.http.post("/admin/clear_cache", headers={header: "elsewhere"}).status_code == 403
    assert router.fleet.num_clearings == 0
    router.post("/admin/clear_cache")
    assert router.fleet.num_clearings == 1


@pytest.mark.parametrize("path", ["/admin/workers", "/status"])
def test_without_a_key_a_name_that_was_pointed_at_loopback_is_refused(router, path):
    def statuses(*hosts):
        return {router.http.get(path, headers={"Host": host}).status_code for host in hosts}

    assert statuses("localhost", "LocalHost:9", "127.0.0.1:9", "[::1]", "[::1]:9", "0.0.0.0:9") == {200}
    assert statuses("site.example:9", "localhost.example", "127.0.0.1.example", "192.0.2.1", "") == {403}


def test_cors_is_off_unless_asked_for(folder, router):
    origin, allow = {"Origin": "https://app.example"}, "Access-Control-Allow-Origin"
    assert allow not in router.http.get("/v1/models", headers=origin).headers
    with Router(folder, api_keys=("user",), allowed_origins=(origin["Origin"],)) as shared:
        asked = {"Access-Control-Request-Headers": "authorization"}
        preflight = shared.http.options(COMPLETE, headers=origin | asked)
        assert (preflight.status_code, preflight.headers["Access-Control-Allow-Headers"]) == (
            204,
            "authorization",
        )
        stream = shared.http.post(COMPLETE, json=STREAM, headers=origin | {"Authorization": "Bearer user"})
        assert stream.headers[allow] == origin["Origin"]
        assert allow not in shared.http.get("/health", headers={"Origin": "https://other.example"}).headers


def test_request_ids(router):
    response = router.http.post(COMPLETE, json={"prompt": "a"})
    assert response.headers["X-Request-Id"] == response.json()["id"] == router.fleet.requests[-1].id
    assert router.http.get("/nowhere", headers={"X-Request-Id": "mine"}).headers["X-Request-Id"] == "mine"


def test_before_any_worker_there_is_a_503_with_the_reason(router, monkeypatch):
    monkeypatch.setattr(router.fleet, "known_limits", None)
    for response in (router.http.get("/health"), router.http.post(COMPLETE, json=STREAM)):
        assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
        assert "Waiting for a worker" in response.json()["error"]["message"]


def test_a_waiting_stream_gets_keep_alives_and_then_an_error_event(router, monkeypatch):
    monkeypatch.setattr(limits, "KEEP_ALIVE_S", 0.02)
    router.fleet.hold_at = 0
    with router.http.stream("POST", COMPLETE, json=STREAM) as response:
        lines = filter(None, response.iter_lines())
        assert [next(lines) for _ in range(3)] == [": keep-alive"] * 3
        router.fleet.hold_at, router.fleet.failure = 2, NO_WORKER
        *tokens, last = [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
    assert len(tokens) == 2
    assert last["error"]["code"] == "no_worker"


def test_a_client_that_strips_each_read_loses_no_event_after_a_keep_alive(router, monkeypatch):
    """vLLM's load generator does, and took whole streams for one comment."""
    monkeypatch.setattr(limits, "KEEP_ALIVE_S", 0.02)
    router.fleet.hold_at = 0
    with router.http.stream("POST", COMPLETE, json=STREAM) as response:
        reads = response.iter_raw()
        received = next(reads).strip()
        router.fleet.hold_at, router.fleet.failure = 2, NO_WORKER
        while b"data: " not in received:
            received += next(reads).strip()
    assert received.startswith(b": keep-alive")
    assert received.partition(b"data: ")[0].endswith(b"\n\n")


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_before_the_first_token_is_a_status(router, monkeypatch, stream):
    monkeypatch.setattr(limits, "KEEP_ALIVE_S", 100)
    router.fleet.hold_at, router.fleet.failure = 0, NO_WORKER
    assert router.refusal(COMPLETE, 503, prompt=["a", "b"], stream=stream)["type"] == "server_error"


def test_a_fault_in_rendering_fails_only_its_request(router, monkeypatch):
    def events(self, delta, original=CompletionEncoder.events):
        return 1 / 0 if 12 in delta.token_ids and self._body.prompt == "bad" else original(self, delta)

    monkeypatch.setattr(CompletionEncoder, "events", events)
    router.fleet.hold_at = 1
    with ThreadPoolExecutor() as threads:
        bad = threads.submit(router.http.post, COMPLETE, json=STREAM | {"prompt": "bad"})
        good = threads.submit(router.events, COMPLETE, prompt="good")
        wait_until(lambda: len(router.fleet.open) == 2, "both requests")
        router.fleet.hold_at = None
    assert json.loads(data_of(bad.result().content)[-1])["error"]["code"] == "internal"
    assert good.result()[-1]["choices"][0]["finish_reason"] == "stop"


@pytest.mark.parametrize("hold_at", [0, 2])
@pytest.mark.parametrize("stream", [False, True])
def test_a_vanished_client_is_cancelled(router, stream, hold_at):
    def cancelled():
        return REGISTRY.get_sample_value("kvrelay_router_requests_total", {"outcome": "cancelled"}) or 0

    router.fleet.hold_at, before = hold_at, cancelled()
    with connect(router, {"prompt": "a", "stream": stream}):
        wait_until(lambda: router.fleet.open, "the request")
    wait_until(lambda: cancelled() == before + 1, "the cancellation")


def test_a_client_of_http_1_0_gets_plain_events(router):
    with connect(router, STREAM, "1.0") as connection:
        body = connection.makefile("rb").read().partition(b"\r\n\r\n")[2]
    assert all(line.startswith(b"data: ") for line in body.split(b"\n") if line)
    assert data_of(body)[-1] == "[DONE]"


def flood(router):
    """A request whose stream is far larger than the sockets' buffers."""
    router.fleet.known_limits = FleetLimits(10**6, 10**6)
    router.fleet.script, router.fleet.tokens_per_step = router.encode("x"), 100
    return STREAM | {"max_tokens": 20_000, "logprobs": 20}


def test_a_slow_client_delays_nobody_holds_little_and_loses_nothing(folder):
    with Router(folder) as router, connect(router, flood(router), "1.0") as slow:
        wait_until(lambda: router.fleet.requests and not router.fleet.open, "the fleet to finish")
        assert router.post(COMPLETE, prompt="a", max_tokens=3)["choices"][0]["text"] == "xxx"
        (reply,) = router.gateway._replies
        assert reply.usage().completion_tokens < 20_000  # the rest waits as ids
        *events, last = data_of(slow.makefile("rb").read())
        assert "".join(json.loads(event)["choices"][0]["text"] for event in events) == "x" * 20_000
        assert last == "[DONE]"


def test_a_client_that_stops_reading_is_dropped(folder):
    with Router(folder, slow_client_timeout_s=0.2) as router:
        body = flood(router) | {"max_tokens": 900_000}
        with connect(router, body):
            wait_until(lambda: router.fleet.requests and not router.gateway._replies, "the drop")
        with kvrelay.Client(router.grpc_address) as client:
            stream = client.stream("a", max_tokens=900_000, logprobs=20)
            next(stream)
            wait_until(lambda: not router.gateway._replies, "the drop")


def test_a_huge_prompt_does_not_hold_up_other_requests(router, monkeypatch):
    tokenizer, entered, released = (
        router.backend.model.tokenizer,
        threading.Semaphore(0),
        threading.Event(),
    )

    def encode(text, original=tokenizer.encode, **options):
        if len(text) > 1000:
            entered.release()
            released.wait(120)
        return original(text, **options)

    monkeypatch.setattr(tokenizer, "encode", encode)
    monkeypatch.setattr(router.fleet, "known_limits", FleetLimits(10**5, 10**5))
    with ThreadPoolExecutor(8) as threads:
        huge = [threads.submit(router.refusal, COMPLETE, prompt="☃" * 40_000) for _ in range(8)]
        assert entered.acquire(timeout=120)
        assert router.events(COMPLETE, prompt="a")
        assert not any(future.done() for future in huge)
        released.set()
    assert {future.result()["code"] for future in huge} == {"context_length_exceeded"}


def test_a_full_router_answers_429(folder):
    with Router(folder, max_open_sequences=3) as router, kvrelay.Client(router.grpc_address) as client:
        router.fleet.hold_at = 1
        with connect(router, STREAM | {"n": 2}):
            wait_until(lambda: router.fleet.open, "the request")
            response = router.http.post(COMPLETE, json=STREAM | {"n": 2})
            assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
            with pytest.raises(kvrelay.RateLimitError):
                client.generate("a", n=2)
            assert client.generate("a", max_tokens=1).finish_reason == "length"
        router.wait_idle()
        assert len(client.generate("a", max_tokens=1, n=3).choices) == 3


@pytest.mark.parametrize("in_time", [True, False])
def test_a_drain_finishes_its_streams_or_says_that_it_could_not(folder, in_time):
    with Router(folder, drain_timeout_s=100 if in_time else 0) as router:
        router.fleet.hold_at = 1
        with router.http.stream("POST", COMPLETE, json=STREAM) as response:
            router.begin_drain()
            if in_time:
                wait_until(lambda: router.http.get("/health").status_code == 503, "it to turn unready")
                assert router.refusal(COMPLETE, 503, prompt="a")["code"] == "shutdown"
                router.fleet.hold_at = None
            last = data_of(response.read())[-1]
    assert last == "[DONE]" if in_time else json.loads(last)["error"]["code"] == "shutdown"


def test_a_drain_closes_kept_connections_so_that_clients_reach_another_router(folder):
    with Router(folder, drain_timeout_s=1000) as router, connect(router, STREAM) as idle:
        received = b""
        while not received.endswith(b"0\r\n\r\n"):
            received += idle.recv(4096)
        router.fleet.hold_at = 1
        with connect(router, STREAM) as busy:
            wait_until(lambda: router.fleet.open, "the request")
            router.begin_drain()
            assert idle.recv(1) == b""
            refusal = router.http.post(COMPLETE, json=STREAM)
            assert (refusal.status_code, refusal.headers["Connection"]) == (503, "close")
            router.fleet.hold_at = None
            assert b"[DONE]" in busy.makefile("rb").read()


def test_a_drain_finishes_grpc_streams_and_sends_new_calls_to_the_next_router_at_that_address(folder):
    with Router(folder, drain_timeout_s=1000) as old, kvrelay.Client(old.grpc_address) as client:
        old.say("one two three")
        old.fleet.hold_at = 1
        stream = client.stream("a")
        next(stream)
        old.begin_drain()
        try:
            port = old.config.grpc_port
            wait_until(lambda: not is_listening("127.0.0.1", port), "the port to be given up")
            with Router(folder, grpc_port=port) as new:
                client.generate("b", max_tokens=1)
                old.fleet.hold_at = None
                assert list(stream)[-1].finish_reason == "stop"
                assert (len(old.fleet.requests), len(new.fleet.requests)) == (1, 1)
        finally:
            old.fleet.hold_at = None


def test_a_chat_template_comes_from_a_file(router, tmp_path):
    path = tmp_path / "chat.jinja"
    config = dataclasses.replace(router.config, chat_template=str(path))
    with pytest.raises(StartupError, match="--chat-template"):
        load_served_model(config)
    path.write_text("\ufeff{{ messages }}")
    assert load_served_model(config).tokenizer.chat_template(with_tools=False) == "{{ messages }}"
