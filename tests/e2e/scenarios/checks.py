"""Loads for a deployment, and their comparison with one process that has none of its features."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import pytest
import torch

from kvrelay_core.config import EngineConfig, ModelSource
from kvrelay_core.request import SamplingParams
from kvrelay_engine.startup import start_engine
from testing.bare_engine import BareEngine
from testing.ranks import losing_a_rank
from testing.servers import PATIENCE_S
from testing.traffic import undisturbed

# "small" scales ranks and loads down. "full" has the deployments' own rank counts and prompt lengths.
SCALES = [pytest.param(False, id="small"), pytest.param(True, id="full")]


@dataclass
class Reply:
    prompt: list[int]
    max_tokens: int
    echo: bool = False  # `logprobs` then starts with the prompt's second token
    choices: list[int] = field(default_factory=list)  # if any, the only tokens that it may generate
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    cached_tokens: int = 0


class Load:
    """Greedy streams, all open at once."""

    def __init__(self, server, replies):
        self._replies, self.is_streaming = replies, threading.Event()
        self._threads = ThreadPoolExecutor(len(replies))
        self._streams = [self._threads.submit(self._read, server, reply) for reply in replies]

    def finish(self):
        self._threads.shutdown()
        for stream in self._streams:
            stream.result()
        return self._replies

    def _read(self, server, reply):
        options = {"ignore_eos": True, "logprobs": 0, "stream_options": {"include_usage": True}}
        options["logit_bias"] = dict.fromkeys(reply.choices, 100)
        for event in server.stream(
            prompt=reply.prompt, max_tokens=reply.max_tokens, echo=reply.echo, **options
        ):
            for choice in event["choices"]:
                reply.token_ids += choice["token_ids"]
                logprobs = (choice["logprobs"] or {}).get("token_logprobs", [])
                reply.logprobs += [logprob for logprob in logprobs if logprob is not None]
            if event.get("usage"):
                reply.cached_tokens = event["usage"]["prompt_tokens_details"]["cached_tokens"]
            if len(reply.token_ids) > 2:
                self.is_streaming.set()
        assert len(reply.token_ids) == reply.max_tokens
        assert len(reply.logprobs) == reply.max_tokens + reply.echo * (len(reply.prompt) - 1)


def run_undisturbed(server, replies):
    with undisturbed(server):
        return Load(server, replies).finish()


def run_losing_a_rank(server, replies, rank, nodes=None):
    load = Load(server, replies)
    assert load.is_streaming.wait(10 * PATIENCE_S)
    with losing_a_rank(server, "decode", rank, nodes=nodes):
        assert any(0 < len(reply.token_ids) < reply.max_tokens for reply in replies), "no stream was cut"
        load.finish()
    server.wait_idle()
    return replies


class SingleProcess:
    """Teacher-forced, so that a tie within rounding does not spoil the comparison of the tokens after it."""

    def __init__(self, folder, *, tolerance=1e-3, **settings):
        config = EngineConfig(device="cpu", cpu_threads=1, prefix_caching=False, **settings)
        engine = start_engine(ModelSource("tiny", folder, ""), config)
        self._engine, self._tolerance = BareEngine(engine.executor, engine.limits, engine.layout), tolerance

    def assert_same(self, replies):
        params = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=1)
        outputs = self._engine.generate([reply.prompt + reply.token_ids for reply in replies], params)
        errors = torch.cat([_errors(reply, output) for reply, output in zip(replies, outputs, strict=True)])
        print(f"{len(errors)} tokens: median error {errors.median():.2g}, worst {errors.max():.2g}")
        # Among thousands of tokens, rounding tips one's choice of experts, which moves its logits a lot.
        assert (~(errors <= self._tolerance)).sum() <= len(errors) // 5000, errors.topk(10)


def _errors(reply, output):
    """How far each logprob is from the reference's, and each generated token from being its likeliest."""
    end = len(reply.prompt) + reply.max_tokens
    entries = [output.logprobs[position] for position in range(end - len(reply.logprobs), end)]
    own = torch.tensor([entry.logprob for entry in entries])
    shortfall = torch.tensor([entry.top_logprobs[0] for entry in entries]) - own
    shortfall[: -reply.max_tokens] = 0
    return torch.maximum(shortfall, (own - torch.tensor(reply.logprobs)).abs())
