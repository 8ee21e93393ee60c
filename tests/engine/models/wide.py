"""Holds a few layers of a published model to transformers, through the engine in bfloat16 with graphs on."""

import gc

import torch

from kvrelay_core.config import EngineConfig, ModelSource
from kvrelay_core.request import SamplingParams
from kvrelay_engine.startup import start_engine
from testing.bare_engine import BareEngine
from testing.checkpoints import random_prompt, write_checkpoint
from testing.mtp import PaperMtp
from testing.oracle import Oracle
from testing.published import PUBLISHED

NUM_OUTPUTS = 24
_SIZES = ("_size", "_dim", "_heads", "_rank", "_eps", "index_topk", "routed_scaling_factor")


def widths_of(name):
    config = PUBLISHED[name].config
    return {field: value for field, value in config.items() if field.endswith(_SIZES)}


def write(folder, family, fields):
    fields = fields | {"vocab_size": 4096, "initializer_range": 0.02, "max_position_embeddings": 4096}
    with torch.device("cuda"):
        write_checkpoint(folder, family, dtype="bfloat16", **fields)
    _free_memory()
    return folder


def start(folder, speculation=None):
    limits = {"kv_cache_bytes": 1 << 29, "max_num_seqs": 12, "max_num_batched_tokens": 1024}
    config = EngineConfig("cuda", speculate=speculation, **limits)
    engine = start_engine(ModelSource("wide", folder, ""), config)
    return BareEngine(engine.executor, engine.limits, engine.layout)


def error_ratios(engine, folder, oracle=Oracle):
    """Our error against float32 over that of bfloat16 transformers: in short contexts, and past 2,048."""
    params = SamplingParams(NUM_OUTPUTS, temperature=3.0, logprobs=20)  # so hot, random drafts come true
    steps = [[random_prompt(length) for length in own] for own in ([2500], [1, 63, 65], range(5, 900, 99))]
    outputs = [output for prompts in steps for output in engine.generate(prompts, params)]
    prompts = [prompt for prompts in steps for prompt in prompts]
    contexts = [prompt + output.token_ids[:-1] for prompt, output in zip(prompts, outputs, strict=True)]
    entries = [list(output.logprobs.values()) for output in outputs]
    ours = torch.tensor([[entry.top_logprobs for entry in own] for own in entries])
    token_ids = torch.tensor([[entry.top_token_ids for entry in own] for own in entries])

    def logprobs(dtype):
        _free_memory()
        model = oracle(folder, dtype=dtype, device="cuda")
        return torch.stack([model.logprobs(own, last=NUM_OUTPUTS) for own in contexts]).gather(2, token_ids)

    exact, rounded = logprobs("float32"), logprobs("bfloat16")
    # Medians, since now and then either of us picks another expert.
    short, long = (
        float((ours - exact)[part].abs().median() / (rounded - exact)[part].abs().median())
        for part in (slice(1, None), slice(1))
    )
    print(f"{short:.2f} of transformers' error, and {long:.2f} past 2,048 tokens")
    return short, long


def assert_drafts_follow_the_paper(engine, folder):
    drafted, complete = [], engine.scheduler.update_from_output

    def note_drafts(step, result):
        complete(step, result)
        drafted.extend((list(own.token_ids), own.drafts) for own in step.decodes if own.will_continue)

    engine.scheduler.update_from_output = note_drafts
    engine.generate([random_prompt(length) for length in (2, 30, 62, 300)], SamplingParams(6, temperature=0))
    engine.scheduler.update_from_output = complete
    _free_memory()
    paper, gaps = PaperMtp(folder, "cuda"), []
    for token_ids, drafts in drafted:
        logits = paper.logits(token_ids, len(drafts), drafts)
        gaps += (logits.amax(-1) - logits[range(len(drafts)), drafts]).tolist()
    print(f"{gaps.count(0)} of {len(gaps)} drafts are those of the paper in float32")
    assert torch.tensor(gaps).quantile(0.9) < 0.2  # a token taken at random is about 4 behind


def _free_memory():
    gc.collect()
    torch.cuda.empty_cache()
