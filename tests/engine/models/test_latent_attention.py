"""DeepSeek's and GLM's attention. test_families.py holds the plain cases to transformers."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from kvrelay_core.config import ModelSource
from kvrelay_core.errors import StartupError
from kvrelay_engine.layers.base import ForwardContext
from kvrelay_engine.models import read_model_config
from kvrelay_engine.pool_memory import describe
from kvrelay_kernels import latent
from kvrelay_kernels.batch import ChunkSpan
from kvrelay_kernels.fp8 import FP8
from kvrelay_kernels.mode import KernelMode
from testing.checkpoints import random_prompt
from testing.meshes import on_ranks
from testing.model_steps import PAGE_SIZE, Steps, load
from testing.published import PUBLISHED
from testing.quantised import quantise

DENSE_AND_SPARSE = ["deepseek_v3", "glm_moe_dsa"]
PROMPTS = [random_prompt(length) for length in (70, 33, 6)]


def poisoned(steps):
    """A slot that was never written holds NaN, or the bytes of an FP8 NaN."""
    for cache in steps.cache:
        cache.view(torch.uint8).fill_(0xFF)
    return steps


def assert_matches(logits, oracle, prompts=PROMPTS):
    for prompt, found in zip(prompts, logits, strict=True):
        torch.testing.assert_close(found, oracle.logits(prompt), atol=3e-4, rtol=0)


YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 128}
VARIATIONS = {
    "uncompressed queries": {"q_lora_rank": None},
    "rope in halves, and biases": {"rope_interleave": False, "attention_bias": True},
    "unequal mscales": {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.6}},
    "wide values": {"v_head_dim": 48, "first_k_dense_replace": 0},
    "narrow values": {"v_head_dim": 8, "first_k_dense_replace": 2},
}


@pytest.mark.parametrize("options", VARIATIONS.values(), ids=VARIATIONS)
def test_variations_match_transformers(checkpoint, oracle, options):
    folder = checkpoint("deepseek_v3", **options)
    assert_matches(poisoned(Steps(load(folder), PROMPTS)).run([29, 33, 1], padding=2), oracle(folder))


@pytest.mark.parametrize(
    ("family", "tensor", "context", "mode"),
    [
        ("deepseek_v3", 2, 1, KernelMode.REFERENCE),
        ("deepseek_v3", 4, 2, KernelMode.REFERENCE),
        ("deepseek_v3", 2, 2, KernelMode.REFERENCE_DETERMINISTIC),
        ("deepseek_v32", 2, 1, KernelMode.REFERENCE),
        ("glm_moe_dsa", 4, 4, KernelMode.REFERENCE),
        pytest.param("deepseek_v3", 16, 16, KernelMode.REFERENCE, marks=pytest.mark.slow),
    ],
)
def test_ranks_give_transformers_logits(checkpoint, oracle, family, tensor, context, mode):
    folder = checkpoint(
        family, **({"num_attention_heads": 16, "num_key_value_heads": 16} if tensor > 4 else {})
    )

    def run(mesh):
        return poisoned(Steps(load(folder, mesh=mesh, mode=mode), PROMPTS)).run([29, 31, 1], padding=2)

    results = on_ranks(run, tensor_parallel_size=tensor, context_parallel_size=context)
    assert_matches(results[-1], oracle(folder))


@pytest.mark.parametrize(("family", "scheme"), [("glm_moe_dsa", "fp8"), ("deepseek_v3", "w4a16")])
def test_quantised_checkpoints_match_their_dequantised_twins(checkpoint, oracle, tmp_path, family, scheme):
    folder, twin = quantise(checkpoint(family), tmp_path, scheme, size=16, keep="weights_proj")
    results = on_ranks(
        lambda mesh: Steps(load(folder, mesh=mesh), PROMPTS).run([29, 31, 1]),
        tensor_parallel_size=2,
        context_parallel_size=2,
    )
    assert_matches(results[-1], oracle(twin))


@pytest.mark.parametrize("context", [1, 2])
def test_a_long_context_is_expanded_in_pieces(checkpoint, oracle, context):
    folder = checkpoint("deepseek_v3", max_position_embeddings=4096, rope_parameters=None)
    prompts, piece_tokens = (
        [random_prompt(2301), random_prompt(901)],
        latent.select(KernelMode.REFERENCE).piece_tokens,
    )
    assert len(latent.cut_contexts([ChunkSpan(0, 0, 755, 2301)], PAGE_SIZE, piece_tokens)) >= 3

    def run(mesh):
        return poisoned(Steps(load(folder, mesh=mesh), prompts)).run([773, 333])

    results = on_ranks(run, tensor_parallel_size=context, context_parallel_size=context)
    assert_matches(results[0], oracle(folder), prompts)


@pytest.mark.parametrize("family", DENSE_AND_SPARSE)
@pytest.mark.parametrize("context", [1, 2])
def test_drafts_are_causal_among_themselves(checkpoint, oracle, family, context):
    folder, prompts = checkpoint(family), [random_prompt(43), random_prompt(8), random_prompt(50)]

    @torch.inference_mode()
    def run(mesh):
        steps = poisoned(Steps(load(folder, mesh=mesh), prompts))
        steps.model.forward(steps.next_batch([40, 5, 30])[0], steps.cache)
        batch, _ = steps.next_batch([3, 3, 20], padding=4)
        counts = torch.tensor([2, 3], dtype=torch.int32)
        batch = replace(batch, counts=counts, max_decodes=2, decode_tokens=3, chunks=batch.chunks[2:])
        return steps.model.logits(steps.model.forward(batch, steps.cache))[:26]

    expected = [oracle(folder).logits(prompt, last=n) for prompt, n in zip(prompts, (3, 3, 20), strict=True)]
    logits = on_ranks(run, tensor_parallel_size=context, context_parallel_size=context)[0]
    torch.testing.assert_close(logits, torch.cat(expected), atol=3e-4, rtol=0)


@pytest.mark.parametrize("family", DENSE_AND_SPARSE)
def test_a_step_of_only_padding_touches_only_the_dummy_page(checkpoint, family):
    steps = Steps(load(checkpoint(family)), PROMPTS)
    batch, _ = steps.next_batch([0, 0, 0], padding=4)
    zeros = torch.zeros(5, dtype=torch.int32)
    batch = replace(batch, query_starts=zeros, seq_lens=zeros[:4], page_tables=zeros[:4, None], max_decodes=4)
    with torch.inference_mode():
        steps.model.forward(batch, steps.cache)
        steps.model.rehearse(ForwardContext(batch, steps.cache))
    assert all(cache[0].any() and not cache[1:].any() for cache in steps.cache)


def test_an_fp8_cache_is_read_alike_by_chunks_decodes_and_context_ranks(checkpoint, oracle):
    folder, prompt = checkpoint("deepseek_v3", num_hidden_layers=1), random_prompt(24)

    def run(mesh, num_tokens):
        return poisoned(Steps(load(folder, mesh=mesh, kv_dtype=FP8), [prompt])).run([num_tokens])[0]

    chunked, exact = run(None, 24), oracle(folder).logits(prompt)
    assert 0.001 < (chunked - exact).norm() / exact.norm() < 0.1
    for num_tokens in (1, 11):
        shared = on_ranks(lambda mesh: run(mesh, num_tokens), tensor_parallel_size=2, context_parallel_size=2)  # noqa: B023
        torch.testing.assert_close(shared[0], chunked, atol=3e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", DENSE_AND_SPARSE)
def test_deterministic_logits_ignore_batch_and_chunks(checkpoint, family, dtype):
    model = load(checkpoint(family), mode=KernelMode.REFERENCE_DETERMINISTIC, dtype=dtype)
    prompts = [random_prompt(length) for length in (40, 50, 9)]
    (alone,) = Steps(model, prompts[:1]).run([1])
    for num_tokens, padding in [([40, 50, 9], 0), ([7, 30, 1], 5)]:
        assert torch.equal(Steps(model, prompts).run(num_tokens, padding)[0], alone)


def test_the_indexer_matters_past_its_top_k(checkpoint):
    folder = checkpoint("glm_moe_dsa")
    top_k = json.loads((folder / "config.json").read_text())["index_topk"]
    (sparse,), (dense,) = (Steps(load(folder, index_topk=k), PROMPTS[:1]).run([70]) for k in (top_k, 70))
    torch.testing.assert_close(sparse[:top_k], dense[:top_k], atol=1e-4, rtol=0)
    assert (sparse - dense)[2 * top_k :].abs().amax(1).min() > 0.1


def test_a_layer_that_shares_an_indexer_keeps_no_keys(checkpoint):
    specs = load(checkpoint("glm_shared_indexer")).cache_specs
    assert {spec.entry.name: spec.layers for spec in specs} == {"index": (0, 2, 4), "latent": (0, 1, 2, 3, 4)}


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"index_topk_freq": 4, "index_skip_topk_offset": 3, "index_topk_pattern": None},
        {"index_topk_freq": 3},
        {"index_topk_freq": 2, "index_topk_pattern": "FSSFFSFSSSSF"},
        {"index_topk_freq": 2, "indexer_types": ["full", "shared", "shared"] * 4},
    ],
    ids=str,
)
def test_which_layers_share_an_indexer_is_read_as_transformers_does(tmp_path, fields):
    config = PUBLISHED["GLM-5-FP8"].config | fields | {"num_hidden_layers": 12}
    (tmp_path / "config.json").write_text(json.dumps(config))
    kinds = AutoConfig.from_pretrained(tmp_path).indexer_types
    shared = [index for index, kind in enumerate(kinds) if kind == "shared"]
    assert list(read_model_config(ModelSource("GLM", tmp_path, "")).joined_layers) == shared


def test_indexers_that_the_config_does_without_are_left_unread(checkpoint, oracle, tmp_path):
    shutil.copytree(checkpoint("glm_moe_dsa"), tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"indexer_types": ["full", "shared"]}))
    assert_matches(Steps(load(tmp_path), PROMPTS).run([70, 33, 6]), oracle(tmp_path))


@pytest.mark.parametrize("layer_type", ["deepseek_sparse_attention", "indexed_attention"])
def test_the_layer_types_of_transformers_5_17_and_5_27_both_load(checkpoint, oracle, layer_type):
    folder = checkpoint("deepseek_v32")
    model = load(folder, layer_types=[layer_type] * 2)
    assert_matches(Steps(model, PROMPTS).run([70, 33, 6]), oracle(folder))


def test_pages_have_the_published_sizes(checkpoint):
    widths = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128, "num_hidden_layers": 1}
    model = load(checkpoint("glm_moe_dsa", **widths), dtype=torch.bfloat16)
    assert sorted(describe(spec, 64).page_bytes for spec in model.cache_specs) == [8448, 73_728]


def test_the_published_layout_loads(checkpoint, oracle, tmp_path):
    """It has the old spelling of rope, and a layer for further tokens after the last."""
    folder = checkpoint("deepseek_v32")
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": {"type": rope.pop("rope_type"), **rope}}
    config |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "ep_size": 1}
    for derived in ("mlp_layer_types", "layer_types", "head_dim", "qk_head_dim"):
        config.pop(derived, None)
    (tmp_path / "config.json").write_text(json.dumps(config))
    tensors = load_file(folder / "model.safetensors")
    extra = {f"model.layers.2.{name}.weight": torch.ones(4) for name in ("enorm", "shared_head.head")}
    save_file(tensors | extra, tmp_path / "model.safetensors")
    assert_matches(Steps(load(tmp_path), PROMPTS).run([70, 33, 6]), oracle(folder))


@pytest.mark.parametrize(
    "overrides",
    [{"indexer_types": ["shared", "full"]}, {"q_lora_rank": None}, {"mlp_layer_types": ["dense"]}],
    ids=lambda overrides: next(iter(overrides)),
)
def test_what_is_not_supported_is_refused_by_name(checkpoint, overrides):
    with pytest.raises(StartupError, match=next(iter(overrides))):
        load(checkpoint("glm_moe_dsa"), **overrides)


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        ("deepseek_v3", KernelMode.FAST),
        pytest.param("deepseek_v3", KernelMode.DETERMINISTIC, marks=pytest.mark.slow),
        pytest.param("glm_moe_dsa", KernelMode.FAST, marks=pytest.mark.slow),
        pytest.param("glm_shared_indexer", KernelMode.DETERMINISTIC, marks=pytest.mark.slow),
        pytest.param("glm4_moe", KernelMode.FAST, marks=pytest.mark.slow),
        pytest.param("minimax_m2", KernelMode.FAST, marks=pytest.mark.slow),
        pytest.param("minimax_m2", KernelMode.DETERMINISTIC, marks=pytest.mark.slow),
    ],
)
def test_the_triton_kernels_give_transformers_logits(checkpoint, oracle, family, mode):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    folder = checkpoint(family, num_hidden_layers=2 if family in ("glm_shared_indexer", "glm4_moe") else 1)
    prompts = [random_prompt(36 if family.startswith("glm_") else 12), random_prompt(3)]
    steps = poisoned(Steps(load(folder, mode=mode, device=device), prompts, device))
    assert_matches(steps.run([len(prompts[0]) - 2, 1], padding=1), oracle(folder), prompts)


@pytest.mark.parametrize("context_size", [1, 2])
def test_a_graph_absorbs_chunks_without_knowing_their_lengths(checkpoint, oracle, context_size):
    folder = checkpoint("deepseek_v3")
    results = on_ranks(
        lambda mesh: Steps(load(folder, mesh=mesh), PROMPTS, mesh=mesh, as_graph=True).run(
            [17, 1, 4], padding=3
        ),
        tensor_parallel_size=context_size,
        context_parallel_size=context_size,
    )
    assert_matches(results[0], oracle(folder))
