"""The line that each request leaves in the log."""

import json
import logging
import socket
import weakref

import grpc
import pytest

import kvrelay
from kvrelay_protos import inference_pb2 as pb
from kvrelay_protos.inference_pb2_grpc import InferenceServiceStub
from kvrelay_router.call import ApiCall
from kvrelay_router.errors import RequestError
from kvrelay_rpc.logs import _JsonFormatter, _TextFormatter
from testing.servers import wait_until
from tests.router.harness import Router

TEXT = "zebrafinch"
KEY = {"x-api-key": "second-secret"}


@pytest.fixture(scope="module")
def shared_router(folder):
    with Router(folder, api_keys=("first-secret", "second-secret")) as router:
        yield router


@pytest.fixture
def lines(caplog):
    """Waits for so many lines, and gives them as --log-format json would."""
    caplog.set_level(logging.INFO, "kvrelay_router.call")

    def records():
        return [record for record in caplog.records if record.name == "kvrelay_router.call"]

    def read(count):
        wait_until(lambda: len(records()) >= count, "the log")
        texts = [_JsonFormatter("router").format(record) for record in records()]
        assert len(texts) == count
        assert not any(TEXT in text or "secret" in text for text in texts)
        return list(map(json.loads, texts))

    return read


def test_an_answer_has_one_line_with_its_id_tenant_tokens_and_timings(router, lines):
    router.say(TEXT)
    for path in ("/health", "/metrics", "/admin/workers"):
        router.http.get(path)
    response = router.http.post(f"/v1/completions?q={TEXT}", json={"prompt": TEXT}, headers=KEY)
    with kvrelay.Client(router.grpc_address, api_key="first-secret") as client:
        client.generate(TEXT)
    over_http, over_grpc = lines(2)
    usage = response.json()["usage"]
    assert over_http["id"] == response.json()["id"] == response.headers["X-Request-Id"]
    assert (over_http["message"], over_http["tenant"]) == ("POST /v1/completions", "key-2")
    assert (over_grpc["message"], over_grpc["tenant"]) == (
        "gRPC /kvrelay.v1.InferenceService/Generate",
        "key-1",
    )
    for line in (over_http, over_grpc):
        assert (line["status"], line["recoveries"]) == (200, 0)
        assert all(line[name] == usage[name] for name in ("prompt_tokens", "completion_tokens"))
        assert 0 < line["first_token_ms"] <= line["total_ms"]


def test_a_refusal_has_one_line_with_its_cause(router, lines):
    responses = [
        router.http.post("/v1/completions", json={"prompt": TEXT}, headers={"x-api-key": "wrong-secret"}),
        router.http.post("/v1/completions", json={"prompt": "a", "model": TEXT}, headers=KEY),
        router.http.post("/v1/completions", content=TEXT, headers=KEY),
        router.http.get(f"/v1/models/{TEXT}", headers=KEY),
    ]
    with kvrelay.Client(router.grpc_address) as client, pytest.raises(kvrelay.AuthenticationError):
        client.generate(TEXT)
    logged = lines(5)
    assert [line["id"] for line in logged[:4]] == [each.headers["X-Request-Id"] for each in responses]
    assert [(line["status"], line["error"], line.get("tenant")) for line in logged] == [
        (401, "invalid_api_key", None),
        (404, "model_not_found", "key-2"),
        (400, "invalid_request", "key-2"),
        (404, "model_not_found", "key-2"),
        (401, "invalid_api_key", None),
    ]


def test_a_stream_that_is_abandoned_or_fails_is_not_logged_as_a_success(router, lines):
    router.fleet.hold_at, body = 2, {"prompt": "a", "stream": True}
    with router.http.stream("POST", "/v1/completions", json=body, headers=KEY) as response:
        next(response.iter_lines())
    lines(1)
    router.fleet.failure = RequestError(503, TEXT, code="no_worker")
    assert router.http.post("/v1/completions", json=body, headers=KEY).status_code == 200
    abandoned, failed = lines(2)
    assert (abandoned["status"], failed["status"], failed["error"]) == (499, 503, "no_worker")
    assert failed["completion_tokens"] == 2


def test_what_a_client_names_its_request_cannot_pass_for_a_field_or_a_line(router, lines, caplog):
    router.http.get("/no%0Awhere", headers=KEY | {"X-Request-Id": 'a" status=200'})
    lines(1)
    text = _TextFormatter("router").format(caplog.records[-1])
    assert "GET /no%0Awhere id=" in text
    assert r' client_id="a\" status=200" tenant=key-2 status=404 ' in text


def test_nor_can_a_grpc_id_which_workers_log_too(router, lines):
    request = pb.GenerateRequest(prompt="a", request_id="a-1\nERROR \x1b[2J")
    with grpc.insecure_channel(router.grpc_address) as channel:
        list(InferenceServiceStub(channel).Generate(request, metadata=list(KEY.items())))
    assert lines(1)[0]["id"] == "a-1%0AERROR%20%1B%5B2J"
    assert router.fleet.requests[-1].id.isprintable()


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        (f"{TEXT}\r\n\r\n", "malformed_http"),
        (f"Cookie: {TEXT * 2000}\r\n\r\n", "malformed_http"),
        (f"Content-Encoding: gzip\r\nContent-Length: 10\r\n\r\n{TEXT}", "unreadable_body"),
    ],
    ids=["header", "long", "body"],
)
def test_broken_http_has_one_line_and_no_traceback(router, lines, caplog, rest, cause):
    with socket.create_connection((router.http.base_url.host, router.http.base_url.port), 60) as client:
        client.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nx-api-key: second-secret\r\n{rest}".encode()
        )
        assert b" 400 " in client.makefile("rb").read()
    assert [(line["status"], line["error"]) for line in lines(1)] == [(400, cause)]
    assert not any(record.exc_info for record in caplog.records)


def test_a_refused_calls_record_keeps_nothing_of_the_request():
    call, error = ApiCall("POST /v1/completions"), RequestError(400, "Too long.")
    call.fail(error)
    kept = weakref.ref(error)
    del error
    assert kept() is None
