"""API keys, tenants' caches, and which web pages and host names a server without a key answers."""

import grpc
import pytest

import kvrelay
from kvrelay_protos import inference_pb2, inference_pb2_grpc
from tests.router.harness import CHAT, Router

COMPLETE = "/v1/completions"
SITE = "https://site.example"


def status(router, **headers):
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return router.http.post(COMPLETE, json={"prompt": "a"}, headers=named).status_code


@pytest.fixture(scope="module")
def keyed(folder):
    with Router(folder, api_keys=("first", "sec,ond"), admin_key="admin") as router:
        yield router


@pytest.mark.parametrize(
    ("headers", "is_accepted"),
    [
        ({"authorization": "Bearer first"}, True),
        ({"authorization": "bearer sec,ond"}, True),
        ({"x-api-key": "sec,ond"}, True),
        ({"authorization": "Bearer unused", "x-api-key": "first"}, True),
        ({"authorization": "first"}, False),
        ({"authorization": "Bearer sec"}, False),
        ({"x-api-key": "admin"}, False),
        ({"x-api-key": ""}, False),
        ({}, False),
    ],
)
def test_every_key_works_in_either_header_over_http_and_grpc(keyed, headers, is_accepted):
    assert status(keyed, **headers) == (200 if is_accepted else 401)
    with grpc.insecure_channel(keyed.grpc_address) as channel:
        call = inference_pb2_grpc.InferenceServiceStub(channel).GetModel.future(
            inference_pb2.GetModelRequest(), metadata=tuple(headers.items())
        )
        assert call.code() == (grpc.StatusCode.OK if is_accepted else grpc.StatusCode.UNAUTHENTICATED)


def test_the_admin_key_works_in_x_api_key(keyed):
    statuses = [keyed.http.get("/admin/workers", headers={"x-api-key": key}) for key in ("admin", "first")]
    assert [response.status_code for response in statuses] == [200, 401]


def test_each_of_several_keys_has_its_own_cache_in_every_api(keyed):
    def salts(key, salt=None):
        keyed.fleet.reset()
        bodies = {
            COMPLETE: {"prompt": "a"},
            "/v1/chat/completions": {"messages": CHAT},
            "/v1/responses": {"input": "a"},
        }
        for path, body in bodies.items():
            keyed.http.post(path, json=body | {"cache_salt": salt}, headers={"x-api-key": key})
        with kvrelay.Client(keyed.grpc_address, api_key=key) as client:
            client.generate("a", cache_salt=salt)
        assert len(keyed.fleet.requests) == 4
        return {request.prompt.cache_salt for request in keyed.fleet.requests}

    (first,), (second,), (salted,) = salts("first"), salts("sec,ond"), salts("first", "own")
    (forged,) = salts("sec,ond", first)
    assert len({first, second, salted, forged, ""}) == 5
    assert "first" not in first


def test_a_lone_key_leaves_salts_and_so_page_keys_as_they_are(folder):
    with Router(folder, api_keys=("only",)) as router:
        assert status(router, x_api_key="only") == 200
        assert router.fleet.requests[-1].prompt.cache_salt == ""


def test_a_server_with_a_key_answers_any_host_and_origin(keyed):
    assert status(keyed, x_api_key="first", host="llm.example", origin=SITE) == 200


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"origin": SITE}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://localhost:3000"}, 403),
        ({"host": "site.example:8000"}, 403),
        ({"host": "localhost.site.example"}, 403),
        ({"host": "site.example", "x-forwarded-host": "localhost", "x-forwarded-for": "127.0.0.1"}, 403),
        ({"host": "site.example", "origin": "http://site.example"}, 403),
        ({"host": "site.example", "origin": "http://site.example", "x-forwarded-proto": "https"}, 403),
        ({"host": "llm.example", "x-forwarded-proto": "https"}, 403),
        ({"host": "llm.example", "forwarded": "proto=https"}, 403),
        ({"host": "llm.example", "origin": "https://llm.example"}, 403),
        ({"host": "LocalHost:9"}, 200),
        ({"host": "[::1]:9", "origin": "http://[::1]:9"}, 200),
    ],
)
def test_without_a_key_web_pages_and_foreign_names_are_refused(router, headers, expected):
    assert status(router, **headers) == expected
    assert len(router.fleet.requests) == (expected == 200)
    assert router.http.get("/v1/models", headers=headers).status_code == expected
    for path in ("/health", "/live", "/metrics"):
        assert router.http.get(path, headers=headers).status_code == 200


def test_named_origins_and_hosts_are_served(folder):
    with Router(folder, allowed_origins=(SITE,), allowed_hosts=("llm.example",)) as router:
        assert status(router, origin=SITE) == status(router) == 200
        assert status(router, host="llm.example:80") == 200
        assert status(router, host="llm.example", origin="https://llm.example") == 200
        assert status(router, host="other.example", x_forwarded_proto="https") == 403
        assert status(router, origin=f"{SITE}.other.example") == 403


def test_beyond_loopback_any_name_is_served_but_no_foreign_page(router, monkeypatch):
    monkeypatch.setattr("kvrelay_router.api.access.is_loopback", lambda host: False)
    assert status(router, host="kvrelay.llm.svc:8000") == 200
    assert status(router, host="site.example", origin="http://site.example") == 403
    assert status(router, host="llm.example", origin="https://llm.example") == 200  # behind a TLS proxy
    assert status(router, host="llm.example", origin=SITE) == 403
