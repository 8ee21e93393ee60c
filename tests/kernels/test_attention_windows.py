"""Windows whose earlier pages were freed, at the heads of the families that have them."""

import random
from dataclasses import replace

import pytest
import torch

from kvrelay_core.kv_cache.layout import SlidingWindow
from kvrelay_kernels.attention import AttentionShape, select
from kvrelay_kernels.launch import compile_only
from kvrelay_kernels.mode import KernelMode
from testing.attention_steps import Pool
from tests.kernels.test_attention import SMALL, check
from tests.kernels.test_attention_gpu import assert_close, random_step, refill
from tests.kernels.test_attention_variants import with_sinks

GPT_OSS = AttentionShape(64, 8, 64, 64, torch.bfloat16)
GEMMA = AttentionShape(16, 8, 256, 64, torch.bfloat16)
GEMMA_4 = AttentionShape(16, 2, 512, 64, torch.bfloat16)


@pytest.mark.parametrize("mode", KernelMode)
def test_a_step_of_keys_may_begin_in_a_freed_page(mode, device):
    pool = Pool.random(replace(SMALL, page_size=16), [130, 130], device)
    pool.freeing = SlidingWindow(20, range(1))
    check(select(mode), pool, [(0, 112)], [(1, 120, 130)], window=20)


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "window"), [(GPT_OSS, 128), (GEMMA, 1024)], ids=["gpt_oss", "gemma"])
@pytest.mark.parametrize("seqs", [[0], [0, 1, 2]], ids=["alone", "together"])
def test_steps_without_prompts_have_tiles_of_their_own(shape, window, seqs, device):
    whole = Pool.random(shape, [5000] * 3, device)
    whole = with_sinks(whole) if shape is GPT_OSS else whole
    for pool, size in ((whole, None), (replace(whole, freeing=SlidingWindow(window, range(1))), window)):
        for position in (0, 700, 4097):
            decodes = [(seq, position + 63 * seq) for seq in seqs]
            output = pool.attend(select(KernelMode.FAST), decodes, [], window=size)
            assert_close(output, pool.exact(decodes, [], window=size))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "window", "decode_tokens", "soft_cap"),
    [
        pytest.param(GPT_OSS, 128, 1, None, id="gpt_oss"),
        pytest.param(replace(GPT_OSS, fp8=True), 128, 4, None, id="gpt_oss_fp8_drafts"),
        pytest.param(GEMMA, 1024, 1, None, id="gemma"),
        pytest.param(replace(GEMMA, page_size=16), 1024, 4, 3.0, id="gemma_capped_drafts"),
        pytest.param(replace(GEMMA, fp8=True), 1024, 1, 3.0, id="gemma_capped_fp8"),
        pytest.param(GEMMA_4, 512, 4, None, id="gemma_4_drafts"),
    ],
)
def test_one_graph_replays_a_local_and_a_global_layer(shape, window, decode_tokens, soft_cap, device):
    kernels, generator = select(KernelMode.FAST), random.Random(0)
    lengths = [5000, 3000, window + 70, window + 2] + [300, 70, 3] * 5
    whole = Pool.random(shape, [length + decode_tokens for length in lengths], device)
    whole = replace(whole, decode_tokens=decode_tokens, soft_cap=soft_cap)
    if shape.head_dim == GPT_OSS.head_dim:
        whole = with_sinks(whole)
    local = replace(whole, pages=whole.pages.clone(), freeing=SlidingWindow(window, range(1)))
    layers = []
    for pool, size in ((local, window), (whole, None)):
        batch, query = pool.step([(0, 0)], [(1, 0, 2)], padding=4300)
        layers.append((pool, size, replace(batch, max_decodes=128, max_chunks=64), query))

    def attend():
        options = {"scale": shape.head_dim**-0.5, "sinks": whole.sinks, "soft_cap": soft_cap}
        return [
            kernels.attend(query, pool.pages, kernels.plan(batch, shape), window=size, **options)
            for pool, size, batch, query in layers
        ]

    with compile_only():  # in parallel
        attend()
    attend()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = attend()
    for _ in range(12):
        decodes, chunks = random_step(generator, lengths)
        for (pool, _, batch, query), output in zip(layers, outputs, strict=True):
            step, step_query = pool.step(decodes, chunks)
            refill(batch, step)
            query[: len(step_query)] = step_query
            output.fill_(torch.nan)
        graph.replay()
        for (pool, size, *_), output in zip(layers, outputs, strict=True):
            assert_close(output[: len(step_query)], pool.exact(decodes, chunks, window=size))
