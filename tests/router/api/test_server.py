"""The options that shape a router's ports and its model: TLS, a root path, names, and template settings."""

import shutil
import ssl
from contextlib import ExitStack

import grpc
import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvrelay_cli.supervisor.ports import reserve_port
from kvrelay_core.config import ClientTlsConfig
from kvrelay_core.errors import StartupError
from kvrelay_router.api.tls import ClientTls
from testing.certificates import issue, make_authority
from tests.router.harness import CHAT, MODEL, Router, data_of

TEMPLATE = "{{ messages[-1].content }}, {{ mood }} and {{ tone }}"


@pytest.fixture(scope="module")
def moved(folder):
    options = {"default_chat_template_kwargs": {"mood": "calm", "tone": "dry"}, "chat_template": TEMPLATE}
    with Router(
        folder, root_path="/a/llm", model_aliases=("x/y",), reasoning_parser="qwen3", admin_key="k", **options
    ) as router:
        yield router


def test_routes_answer_with_and_without_the_root_path_under_the_same_rules(moved):
    for prefix in ("", "/a/llm"):
        assert moved.post(f"{prefix}/v1/completions?a=b", prompt="Hi")["choices"]
        assert moved.http.get(f"{prefix}/admin/workers").status_code == 401
    assert moved.http.get("/openapi.json").json()["servers"] == [{"url": "/a/llm"}]
    assert moved.http.get("/a/llmhealth").status_code == 404


def test_each_name_is_listed_and_served_and_replies_have_the_first(moved):
    assert [card["id"] for card in moved.http.get("/v1/models").json()["data"]] == [MODEL, "x/y"]
    assert moved.http.get("/v1/models/x/y").json()["id"] == "x/y"
    assert moved.post("/v1/chat/completions", messages=CHAT, model="x/y")["model"] == MODEL
    moved.refusal("/v1/chat/completions", 404, messages=CHAT, model="x")


def test_a_request_overrides_the_default_variables_of_the_template(moved):
    moved.post("/v1/chat/completions", messages=CHAT)
    assert moved.last_prompt == "Hi, calm and dry"
    moved.post("/v1/chat/completions", messages=CHAT, chat_template_kwargs={"tone": "warm"})
    assert moved.last_prompt == "Hi, calm and warm"


def test_a_named_reasoning_parser_splits_what_the_template_does_not_mention(moved):
    moved.say("<think>Hmm.</think>Yes.")
    message = moved.post("/v1/chat/completions", messages=CHAT)["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("Hmm.", "Yes.")


def client_tls(authority, own=None):
    context = ssl.create_default_context(cafile=authority / "ca.crt")
    if own:
        context.load_cert_chain(own / "tls.crt", own / "tls.key")
    return context


def https(router, context):
    url = f"https://127.0.0.1:{router.config.port}"
    context.check_hostname = False  # the certificate has a name, and this is an address
    return httpx.Client(base_url=url, verify=context, trust_env=False, timeout=60)


def ask_grpc(router, authority, own=None):
    pair = [(own / name).read_bytes() for name in ("tls.key", "tls.crt")] if own else []
    credentials = grpc.ssl_channel_credentials((authority / "ca.crt").read_bytes(), *pair)
    options = [("grpc.ssl_target_name_override", "kvrelay"), ("grpc.use_local_subchannel_pool", 1)]
    with grpc.secure_channel(router.grpc_address, credentials, options) as channel:
        return health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=60)


@pytest.mark.needs("openssl")
def test_tls_guards_both_ports_and_follows_a_renewal(folder, tmp_path):
    first, second = make_authority(tmp_path / "first"), make_authority(tmp_path / "second")
    own, client = issue(first, tmp_path / "own"), issue(first, tmp_path / "client")
    tls = ClientTlsConfig(own / "tls.crt", own / "tls.key", first / "ca.crt", ssl.CERT_REQUIRED)
    with ExitStack() as stack:
        probe_port = reserve_port("127.0.0.1", stack)
        router = stack.enter_context(Router(folder, tls=tls, probe_port=probe_port))
        with https(router, client_tls(first, client)) as http:
            body = {"prompt": "Hi", "ignore_eos": True, "max_tokens": 1000, "logprobs": 20}  # past any buffer
            assert data_of(http.post("/v1/completions", json=body | {"stream": True}).content)[-1] == "[DONE]"
            assert http.post("/v1/completions", json=body).json()["usage"]["completion_tokens"] == 1000
        ask_grpc(router, first, client)
        with https(router, client_tls(first)) as http, pytest.raises(httpx.TransportError):
            http.get("/live")
        with pytest.raises(grpc.RpcError):
            ask_grpc(router, first)
        with httpx.Client(base_url=f"http://127.0.0.1:{probe_port}", trust_env=False) as probe:
            assert [probe.get(path).status_code for path in ("/health", "/v1/models")] == [200, 404]

        renewed = issue(second, tmp_path / "renewed")
        for name, authority in (("tls.crt", first), ("tls.key", second)):  # half a renewal is none
            shutil.copy(renewed / name, own)
            with https(router, client_tls(authority, client)) as http:
                assert http.get("/live").status_code == 200
            ask_grpc(router, authority, client)


def test_a_certificate_that_does_not_load_stops_the_start(tmp_path):
    (tmp_path / "cert").write_text("not PEM")
    for name in ("cert", "absent"):
        with pytest.raises(StartupError, match="--ssl-certfile a PEM certificate"):
            ClientTls(ClientTlsConfig(tmp_path / name))
