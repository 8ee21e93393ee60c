"""Each kind of cache gives transformers' output after a hand-off, a prefix hit, a swap, a drain and a crash.

Every context is longer than the sparse families' top-k.
"""

import itertools
import signal
import sys

import pytest

from kvrelay_core.kv_cache.layout import CacheLayout
from kvrelay_engine.pool_memory import describe
from testing.checkpoints import SLIDING_WINDOW, random_prompt
from testing.model_steps import load
from testing.oracle import TIE
from testing.servers import PATIENCE_S, Cluster, Process
from testing.traffic import PAGE_SIZE, counting, undisturbed
from tests.e2e import faulty_decode
from tests.e2e.handoff.deployment import PATIENT_ROUTER
from tests.e2e.recovery.deployment import Deployment, gather

FAMILIES = [
    "qwen3_next",
    "mistral",
    "qwen3_moe",
    "granitemoe",
    "gpt_oss",
    "gemma3",
    "gemma4",
    "gemma4_moe",
    "deepseek_v3",
    "deepseek_v32",
    "deepseek_v4",
    "glm_moe_dsa",
    "glm_shared_indexer",
    "glm4_moe",
    "glm4_moe_lite",
    "kimi_k25",
    "minimax_m2",
    "nemotron_h",
    "nemotron_latent",
    "qwen3_5_text",
    "qwen3_5",
    "qwen3_5_moe",
]
ON_TRANSFORMERS = ["olmo3", "gpt2", "mixtral"]  # windows, learned positions and experts
FAMILIES += ON_TRANSFORMERS
DECODE_POOL_TOKENS = 24 * PAGE_SIZE
SWAPPED_TOKENS = 10 * PAGE_SIZE


class Stream:
    """A greedy completion that has its first token."""

    def __init__(self, server, prompt, max_tokens, **params):
        self.prompt, self.max_tokens = prompt, max_tokens
        params |= {"ignore_eos": True, "logprobs": 1, "stream_options": {"include_usage": True}}
        self._events, self._read = server.stream(prompt=prompt, max_tokens=max_tokens, **params), []
        self.read(1)

    def read(self, num_tokens):
        while not self._read or len(gather(self._read)[0]["token_ids"]) < num_tokens:
            self._read.append(next(self._events))
        return self

    def check(self, oracle):
        """Reads to the end, and returns how many of the prompt's tokens were cached."""
        *events, last = itertools.chain(self._read, self._events)
        output = gather(events)[0]
        assert len(output["token_ids"]) == self.max_tokens
        # Logprobs show damage that is too slight to change a token.
        expected = oracle.logprobs(self.prompt + output["token_ids"][:-1], last=self.max_tokens)
        drawn = expected[range(self.max_tokens), output["token_ids"]].tolist()
        assert output["logprobs"] == pytest.approx(drawn, abs=1e-3), "transformers has other logprobs"
        assert drawn == pytest.approx(expected.amax(1).tolist(), abs=TIE), "transformers has other tokens"
        return last["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture
def folder(family, checkpoint, tmp_path):
    if family not in ON_TRANSFORMERS:
        return checkpoint(family)
    from testing.decoders import write_decoder

    return write_decoder(tmp_path, family, tokenizer=True)


def worker_flags(folder, pool_tokens):
    """Room for as many of the swapped sequences as have `pool_tokens` between them."""
    model = load(folder)
    groups = tuple(describe(spec, PAGE_SIZE) for spec in model.cache_specs)
    layout = CacheLayout(groups, PAGE_SIZE, num_pages=0, window=model.window)
    size_bytes = layout.pages_held(SWAPPED_TOKENS) * pool_tokens // SWAPPED_TOKENS * layout.page_bytes
    if snapshot_bytes := layout.snapshot_bytes:
        size_bytes += max(size_bytes // 2, 2 * snapshot_bytes)  # a third of the pool, and at least two
    sizes = f"--block-size={PAGE_SIZE}", f"--kv-cache-size={size_bytes}", "--cpu-cache-size=32MiB"
    return "--device=cpu", "--max-num-batched-tokens=64", f"--drain-timeout={PATIENCE_S}", *sizes


def decode_worker(cluster):
    command, env = (sys.executable, "-P", faulty_decode.__file__), {"KVRELAY_CLUSTER_SECRET": cluster.secret}
    flags = "--cpu-threads=1", *worker_flags(cluster.model, DECODE_POOL_TOKENS)
    return cluster.enter_context(Process("decode", cluster.model, flags, command=command, env=env)).start()


def hit_a_prefix(server, oracle, has_only_windows):
    prompt = random_prompt(5 * PAGE_SIZE + 3)
    with counting(server) as growth:
        assert Stream(server, prompt, 8).check(oracle) == 0
    # With windows alone, the first three pages have left them.
    assert growth["decode", "received_tokens"] == len(prompt) - 3 * PAGE_SIZE * has_only_windows
    assert Stream(server, prompt + random_prompt(30), 8).check(oracle) >= 4 * PAGE_SIZE


def swap(server, decode, oracle):
    """These reach the decode worker together, and outgrow its pool."""
    prompts = [random_prompt(25 + index, seed=1) for index in range(4)]
    with counting(server) as growth:
        decode.signal(signal.SIGSTOP)
        streams = [Stream(server, prompt, 130) for prompt in prompts]
        decode.signal(signal.SIGCONT)
        for stream in streams:
            stream.check(oracle)
    assert growth["decode", "preemptions"] > 0
    assert growth["decode", "restored_tokens"] > 0
    assert growth["decode", "prefilled_tokens"] == 0


def drain(deployment, leaver, heir, oracle, has_only_windows):
    """`heir` has been frozen from its start, so `leaver` has the stream."""
    router = deployment.router
    stream = Stream(router, random_prompt(70, seed=2), 80, seed=faulty_decode.DAWDLE_SEED).read(3)
    leaver.signal(signal.SIGSTOP)
    heir.signal(signal.SIGCONT)
    heir.wait_for(lambda: deployment.lane(heir).get("state") == "ready", "the router to take it")
    leaver.signal(signal.SIGTERM)
    leaver.signal(signal.SIGCONT)
    stream.check(oracle)
    assert leaver.wait_exit() == 0
    router.wait_for(lambda: deployment.lane(heir)["generated_tokens"], "the heir's report")
    lane = deployment.lane(heir)
    assert lane["received_tokens"] > (SLIDING_WINDOW if has_only_windows else len(stream.prompt))
    assert lane["prefilled_tokens"] == 0


def crash(deployment, victim, oracle):
    stream = Stream(deployment.router, random_prompt(70, seed=3), 80, seed=faulty_decode.DAWDLE_SEED).read(3)
    victim.kill()
    stream.check(oracle)
    assert deployment.continuations("worker_lost") == 1


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_survives_every_move_of_its_cache(family, folder, oracle):
    has_only_windows = family == "mistral"
    with Cluster(folder) as cluster:
        prefill = cluster.worker("prefill", *worker_flags(folder, 4 * DECODE_POOL_TOKENS))
        first, second = decode_worker(cluster), decode_worker(cluster)
        second.signal(signal.SIGSTOP)
        router = cluster.router(prefill, first, second, flags=PATIENT_ROUTER)
        deployment = Deployment(router, [prefill, first, second])
        router.wait_for(router.is_healthy, "its first worker")
        for worker in (prefill, first):
            worker.wait_for(
                lambda w=worker: deployment.lane(w).get("state") == "ready", "the router to take it"
            )

        hit_a_prefix(router, oracle(folder), has_only_windows)
        if not has_only_windows:  # or no sequence would grow
            swap(router, first, oracle(folder))
        drain(deployment, first, second, oracle(folder), has_only_windows)
        crash(deployment, second, oracle(folder))
        router.wait_idle()
        assert deployment.lane(prefill)["state"] == "ready"


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_lost_page_or_state_of_any_group_would_be_noticed(family, folder, oracle):
    flags = worker_flags(folder, DECODE_POOL_TOKENS)
    with Cluster(folder) as cluster:
        decode = decode_worker(cluster)
        router = cluster.router(cluster.worker("prefill", *flags), decode, flags=PATIENT_ROUTER).wait_ready()
        with undisturbed(router):
            Stream(router, random_prompt(70), 40).check(oracle(folder))
            for group in range(len(load(folder).cache_specs)):
                seed = faulty_decode.FORGET_SEED + group
                with pytest.raises(AssertionError, match="transformers has other"):
                    # Long enough to finish a group of compressed attention, and to choose it.
                    Stream(router, random_prompt(70, seed), 40, seed=seed).check(oracle(folder))
