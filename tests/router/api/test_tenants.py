"""--tenants at work: caches, limits and usage, over HTTP and gRPC, and as the file changes."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest
import yaml
from prometheus_client import REGISTRY

import kvrelay
from kvrelay_protos import inference_pb2 as pb
from kvrelay_protos.inference_pb2_grpc import InferenceServiceStub
from testing.servers import wait_until
from tests.router.harness import Router

TENANTS = [
    {"name": "default", "keys": ["key-of-default"]},
    {"name": "a", "keys": ["key-of-a", "second-of-a"], "most_urgent_priority": -5},
    {"name": "b", "keys": ["key-of-b"], "cache_group": "a"},
    {"name": "c", "keys": ["key-of-c"], "cache_group": "a", "most_urgent_priority": 10},
    {"name": "slow", "keys": ["key-of-slow"], "requests_per_minute": 2},
    {"name": "brief", "keys": ["key-of-brief"], "tokens_per_minute": 600},
    {"name": "single", "keys": ["key-of-single"], "max_concurrent_requests": 1},
]


class SecretVolume:
    """A file that changes as the kubelet changes one: its folder is a link, which is swapped."""

    def __init__(self, folder):
        self._folder, self._versions = folder, itertools.count()
        self.path = folder / "tenants.yaml"
        self.path.symlink_to("..data/tenants.yaml")

    def write(self, tenants):
        (version := self._folder / f"..{next(self._versions)}").mkdir()
        (version / "tenants.yaml").write_text(yaml.safe_dump({"tenants": tenants}))
        (link := self._folder / "..data_tmp").symlink_to(version.name)
        link.replace(self._folder / "..data")


@pytest.fixture(scope="module")
def volume(tmp_path_factory):
    (volume := SecretVolume(tmp_path_factory.mktemp("secret"))).write(TENANTS)
    return volume


@pytest.fixture(scope="module")
def shared_router(folder, volume):
    with Router(folder, tenants=volume.path, api_keys=("of-the-flag",)) as router:
        yield router


def ask(router, key, **body):
    return router.http.post("/v1/completions", json={"prompt": [5, 6]} | body, headers={"x-api-key": key})


def submitted(router, key, **body):
    assert ask(router, key, **body).status_code == 200
    return router.fleet.requests[-1]


def salt(router, key, **body):
    return submitted(router, key, **body).prompt.cache_salt


def used(tenant, name, **labels):
    return REGISTRY.get_sample_value(f"kvrelay_router_tenant_{name}_total", {"tenant": tenant, **labels}) or 0


def test_a_cache_is_shared_only_by_a_tenants_keys_or_a_group(router):
    default, a, b, c = (salt(router, f"key-of-{name}") for name in ("default", "a", "b", "c"))
    assert default == salt(router, "of-the-flag") == ""
    assert (a, b) == (salt(router, "second-of-a"), c)
    assert len({default, a, b}) == 3
    assert salt(router, "key-of-default", cache_salt="own") == "own"
    assert not {salt(router, "key-of-default", cache_salt=guess) for guess in (a, b)} & {a, b}


CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", CHAT),
        ("/v1/chat/completions/batch", CHAT | {"messages": [CHAT["messages"]] * 2}),
        ("/invocations", CHAT),
        ("/v1/messages", CHAT),
        ("/v1/responses", {"input": "a"}),
        ("/v1/responses", {"input": "a", "background": True}),
    ],
)
def test_every_api_keeps_to_the_tenants_cache_and_priority(router, path, body):
    router.http.post(path, json=body, headers={"x-api-key": "key-of-c"}).raise_for_status()
    given = {(request.prompt.cache_salt, request.priority) for request in router.fleet.requests}
    assert given == {(salt(router, "key-of-c"), 10)}


def test_a_tenants_usage_starts_at_zero(router):
    assert REGISTRY.get_sample_value("kvrelay_router_tenant_cached_tokens_total", {"tenant": "single"}) == 0


def test_a_flood_of_texts_to_tokenise_does_not_queue_before_another_tenant(router, monkeypatch):
    tokenizer, order, released = router.backend.model.tokenizer, [], threading.Event()

    def encode(text, original=tokenizer.encode, **options):
        order.append(text)
        released.wait(120)
        return original(text, **options)

    def tokenize(key, text):
        return router.http.post("/tokenize", json={"prompt": text}, headers={"x-api-key": key})

    monkeypatch.setattr(tokenizer, "encode", encode)
    with ThreadPoolExecutor(31) as threads:
        for _ in range(30):
            threads.submit(tokenize, "key-of-a", "flood")
        size = len(httpx.Request("POST", "/", json={"prompt": "flood"}).content)
        wait_until(lambda: router.backend.intake.waiting_bytes == 30 * size, "the flood")
        threads.submit(tokenize, "key-of-b", "light")
        wait_until(lambda: router.backend.intake.waiting_bytes == 31 * size, "the other tenant")
        released.set()
    assert order.index("light") < 15


def test_a_priority_is_capped(router):
    asked = [("a", -3), ("a", -9), ("b", -9), ("b", 4), ("c", None)]
    given = [submitted(router, f"key-of-{name}", priority=priority).priority for name, priority in asked]
    assert given == [-3, -5, 0, 4, 10]
    with kvrelay.Client(router.grpc_address, api_key="key-of-a") as client:
        client.generate("a", priority=-9)
    assert router.fleet.requests[-1].priority == -5


def test_http_and_grpc_spend_one_allowance_and_are_counted_together(router):
    with kvrelay.Client(router.grpc_address, api_key="key-of-slow") as client:
        assert ask(router, "key-of-slow").status_code == 200
        client.generate([5, 6, 7])
        refused = ask(router, "key-of-slow")
        with pytest.raises(kvrelay.RateLimitError, match="requests_per_minute of 2") as refusal:
            client.generate("a")
    assert refused.status_code == 429
    assert 0 < refusal.value.retry_after_s <= int(refused.headers["Retry-After"]) <= 30
    assert ask(router, "key-of-a").status_code == 200
    wait_until(lambda: used("slow", "requests", status="200") == 2, "the calls to be counted")
    assert used("slow", "requests", status="429") == 2
    assert (used("slow", "prompt_tokens"), used("slow", "completion_tokens")) == (5, 8)


def test_past_its_tokens_a_new_request_is_refused_and_a_resumed_one_waits(router):
    began_s = time.monotonic()
    assert ask(router, "key-of-brief", prompt=[5] * 320, max_tokens=300, ignore_eos=True).status_code == 200
    refused = ask(router, "key-of-brief")
    assert (refused.status_code, "tokens_per_minute" in refused.text) == (429, True)
    resumed = pb.GenerateRequest(
        prompt="a", parameters=pb.Parameters(seed=1), resume=[pb.Delivered(token_ids=[10, 11])]
    )
    with grpc.insecure_channel(router.grpc_address) as channel:
        responses = list(
            InferenceServiceStub(channel).Generate(resumed, metadata=[("x-api-key", "key-of-brief")])
        )
    assert responses[-1].usage.completion_tokens == 4
    assert time.monotonic() - began_s > 2  # 20 tokens too many, at 10 a second
    assert router.fleet.requests[-1].prompt.cache_salt == router.fleet.requests[0].prompt.cache_salt
    wait_until(lambda: used("brief", "completion_tokens") == 300 + 2, "only the new tokens to be counted")


def test_a_place_among_concurrent_requests_is_given_back_however_one_ends(router):
    router.fleet.hold_at = 1
    with ThreadPoolExecutor() as threads:
        held = threads.submit(ask, router, "key-of-single")
        wait_until(lambda: router.fleet.open, "the first request")
        assert ask(router, "key-of-single").status_code == 429
        router.fleet.hold_at = None
        assert held.result().status_code == 200
    assert [ask(router, "key-of-single", n=n).status_code for n in (0, 1)] == [400, 200]


def test_keys_rotate_without_a_restart_and_a_bad_file_changes_nothing(router, volume, caplog):
    before = salt(router, "key-of-a")
    volume.write([{"name": "a", "keys": ["rotated"]}])
    wait_until(lambda: ask(router, "key-of-a").status_code == 401, "the old key to be revoked")
    assert salt(router, "rotated") == before

    volume.path.write_text("tenants:\n- name: a\n  keys: [zebra\n")
    wait_until(lambda: "line 4" in caplog.text, "the error")
    volume.path.resolve().unlink()
    wait_until(lambda: "No such file" in caplog.text, "the error")
    assert "zebra" not in caplog.text
    assert "kvrelay_router_tenants_file_broken 1" in router.http.get("/metrics").text
    assert [ask(router, key).status_code for key in ("rotated", "")] == [200, 401]

    volume.write(TENANTS)
    wait_until(lambda: ask(router, "key-of-a").status_code == 200, "the mended file")
    assert "kvrelay_router_tenants_file_broken 0" in router.http.get("/metrics").text


def test_a_tenant_that_fills_the_router_shuts_no_other_out(folder):
    with Router(folder, api_keys=("heavy", "light"), max_open_sequences=4) as router:
        router.fleet.hold_at = 2
        with ThreadPoolExecutor() as threads:
            held = threads.submit(ask, router, "heavy", n=4)
            wait_until(lambda: router.fleet.open, "the heavy request")
            statuses = [ask(router, key, max_tokens=1).status_code for key in ("heavy", "light")]
            router.fleet.hold_at = None
        assert (statuses, held.result().status_code) == ([429, 200], 200)
