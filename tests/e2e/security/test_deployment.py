"""Real roles with mutual TLS and JSON logs, half-way through a rotation of their secret."""

import json
import socket
import subprocess
from types import SimpleNamespace

import pytest

from kvrelay import Client
from testing.servers import KVRELAY, Cluster, clean_environment
from testing.traffic import PAGE_SIZE, counting
from tests.e2e.handoff.deployment import PATIENT_ROUTER, fresh_prompt, worker_flags

pytestmark = pytest.mark.needs("openssl")

POOL_TOKENS, LENGTH = 32 * PAGE_SIZE, 8 * PAGE_SIZE
OLD = {"KVRELAY_CLUSTER_SECRET": "the old secret", "KVRELAY_ACCEPTED_CLUSTER_SECRET": "the new secret"}
NEW = {"KVRELAY_CLUSTER_SECRET": "the new secret", "KVRELAY_ACCEPTED_CLUSTER_SECRET": "the old secret"}


@pytest.fixture(scope="module")
def roles(checkpoint, certificates, tmp_path_factory):
    """Below its pool, the prefill worker has only a disk and the decode worker only a CPU tier."""
    shared = f"--cluster-tls={certificates}", "--log-format=json"
    disk = "--cpu-cache-size=0", f"--disk-cache={tmp_path_factory.mktemp('disk')}"
    with Cluster(checkpoint()) as cluster:
        prefill = cluster.worker("prefill", *worker_flags(POOL_TOKENS, *shared, *disk), env=OLD)
        decode = cluster.worker(
            "decode", *worker_flags(POOL_TOKENS, *shared, "--cpu-cache-size=16MiB"), env=NEW
        )
        router = cluster.router(prefill, decode, flags=[*shared, *PATIENT_ROUTER], env=NEW).wait_ready()
        yield SimpleNamespace(router=router, prefill=prefill, decode=decode)


def test_kv_crosses_over_tls(roles, checkpoint, oracle):
    prompt = fresh_prompt(LENGTH)
    with counting(roles.router) as growth:
        reply = roles.router.complete(prompt, max_tokens=8, ignore_eos=True)
    oracle(checkpoint()).assert_greedy(prompt, reply["token_ids"])
    assert (growth["decode", "received_tokens"], growth["decode", "prefilled_tokens"]) == (LENGTH, 0)


@pytest.mark.parametrize("evicted", [False, True], ids=["pool", "cpu and disk"])
def test_a_tenant_finds_only_its_own_kv(roles, evicted):
    router, prompt = roles.router, fresh_prompt(LENGTH)

    def run(salt, max_tokens=4):
        with counting(router) as growth:
            router.complete(prompt, max_tokens=max_tokens, ignore_eos=True, cache_salt=salt)
        if evicted:
            router.complete(fresh_prompt(router.total("pages_total", "decode") * PAGE_SIZE - 2), max_tokens=2)
        return growth

    for salt in ("a", "b", None):
        growth = run(salt)
        assert growth["prefill", "prefilled_tokens"] == growth["decode", "received_tokens"] == LENGTH
        assert growth["prefill", "restored_tokens"] == growth["decode", "restored_tokens"] == 0
    again = run("a")
    assert (again["prefill", "prefilled_tokens"], again["decode", "received_tokens"]) == (1, 0)
    assert again["decode", "restored_tokens"] == (LENGTH if evicted else 0)

    # The decode worker never sees a request for one token, so now only the disk can have the KV.
    prompt = fresh_prompt(LENGTH)
    restored = [run(salt, max_tokens=1)["prefill", "restored_tokens"] for salt in "aba"]
    assert restored == [0, 0, LENGTH - 1 if evicted else 0]


def test_every_door_passes_the_salt_on(roles):
    router, text = roles.router, "a long enough prompt " * 6

    def chat(salt):
        messages = [{"role": "user", "content": text}]
        reply = router.post("/v1/chat/completions", messages=messages, max_tokens=1, cache_salt=salt)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    def responses(salt):
        _, reply = router.request(
            "/v1/responses", {"input": text, "max_output_tokens": 16, "cache_salt": salt}
        )
        return reply["usage"]["input_tokens_details"]["cached_tokens"]

    def sdk(salt):
        with Client(router.grpc_address) as client:
            return client.generate(text, max_tokens=1, cache_salt=salt).usage.cached_tokens

    for door in (chat, responses, sdk):
        assert [door(door.__name__ + tenant) > 0 for tenant in "aba"] == [False, False, True]


def test_drain_is_refused_without_the_secret_or_the_certificates(roles, certificates):
    for flags, env, remedy in (
        ([f"--cluster-tls={certificates}"], {}, "KVRELAY_CLUSTER_SECRET"),
        ([], NEW, "--cluster-tls"),
    ):
        command = [*KVRELAY, "drain", roles.decode.address, *flags]
        refused = subprocess.run(command, env=clean_environment(env), capture_output=True, text=True)
        assert (refused.returncode, remedy in refused.stderr) == (1, True)
    assert [lane["state"] for lane in roles.router.workers()] == ["ready", "ready"]


def test_logs_are_json_and_hold_nothing_that_a_user_wrote(roles):
    router, private = roles.router, "zebrafinch"
    router.complete(private, max_tokens=4, cache_salt=private, stop=[private], user=private)
    for path, body in (
        ("/v1/completions", {"prompt": private * 2000}),
        ("/v1/completions", {"prompt": private, "structured_outputs": {"regex": f"({private}"}}),
        ("/v1/chat/completions", {"messages": [{"role": private, "content": {private: private}}]}),
    ):
        assert router.request(path, body)[0] == 400
    # The HTTP parser's error quotes the bytes that it could not read.
    with socket.create_connection((router.host, router.port)) as client:
        head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
        client.sendall(f'{head}{{"prompt": "{private}"}}\r\n'.encode())
        assert b" 400 " in client.recv(100)
    router.wait_for(lambda: '"message": "HTTP"' in router.log, "the broken request's line", 60)

    for role, process in vars(roles).items():
        entries = [json.loads(line) for line in process.log.splitlines()]
        assert {(entry["role"], entry["pid"]) for entry in entries} == {(role, process.pid)}
        assert not any(text in process.log for text in (private, *OLD.values()))
