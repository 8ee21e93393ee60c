import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay_core.config import ModelSource
from kvrelay_core.errors import StartupError
from kvrelay_engine.models import read_model_config
from kvrelay_kernels.mode import KernelMode
from testing.checkpoints import random_prompt
from testing.meshes import on_ranks
from testing.model_steps import Steps, load
from testing.quantised import quantise

PROMPTS = [random_prompt(length) for length in (90, 9)]


def assert_matches(results, oracle):
    for prompt, logits in zip(PROMPTS, results, strict=True):
        torch.testing.assert_close(logits, oracle.logits(prompt), atol=3e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3_next", {"tensor_parallel_size": 4, "expert_parallel": True}),
        ("qwen3_5", {"tensor_parallel_size": 2}),
        # The first stage has no attention, and the last no recurrent layer.
        ("qwen3_5_moe", {"pipeline_parallel_size": 2, "pipeline_layers": (3, 1)}),
    ],
)
def test_ranks_give_transformers_logits(checkpoint, oracle, family, layout):
    folder = checkpoint(family)
    results = on_ranks(
        lambda mesh: Steps(load(folder, mesh=mesh), PROMPTS, mesh=mesh).run([70, 1], 3), **layout
    )
    assert_matches(results[-1], oracle(folder))


@pytest.mark.parametrize(
    ("family", "scheme", "keep"),
    [("qwen3_5", "gptq-act-order", r"in_proj_[ab]$|visual"), ("qwen3_next", "fp8", "in_proj_ba")],
)
def test_quantised_ranks_give_the_dequantised_logits(checkpoint, oracle, tmp_path, family, scheme, keep):
    folder, twin = quantise(checkpoint(family), tmp_path, scheme, keep=keep)
    results = on_ranks(
        lambda mesh: Steps(load(folder, mesh=mesh), PROMPTS, mesh=mesh).run([70, 9]), tensor_parallel_size=2
    )
    assert_matches(results[-1], oracle(twin))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5"])
def test_the_triton_kernels_read_both_layouts(checkpoint, oracle, family):
    folder = checkpoint(family, mlp_only_layers=[0, 1, 2, 3])  # rounding could tip a choice of experts
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, prompts = load(folder, mode=KernelMode.FAST, dtype=torch.float16, device=device), PROMPTS[1:]
    (logits,), exact = Steps(model, prompts, device).run([8], padding=1), oracle(folder).logits(prompts[0])
    assert (logits - exact).norm() < 0.02 * exact.norm()


def test_the_tiny_checkpoints_remember_their_state(checkpoint, oracle):
    """Otherwise no test would notice a snapshot that was lost."""
    folder, prompt = checkpoint("qwen3_next"), random_prompt(200)
    steps = Steps(model := load(folder), [prompt])
    with torch.inference_mode():
        model.forward(steps.next_batch([100])[0], steps.cache)
        steps.cache[[spec.entry.name for spec in model.cache_specs].index("state")].zero_()
    (logits,) = steps.run([100])
    assert (logits[-1] - oracle(folder).logits(prompt)[-1]).abs().max() > 0.5


@pytest.mark.parametrize("mode", [KernelMode.REFERENCE, KernelMode.REFERENCE_DETERMINISTIC])
@torch.inference_mode()
def test_rejected_drafts_leave_no_trace(checkpoint, oracle, mode):
    folder, prompts = checkpoint("qwen3_next"), [random_prompt(30, seed) for seed in range(2)]
    steps = Steps(model := load(folder, mode=mode), prompts)
    expected = [oracle(folder).logits(prompt) for prompt in prompts]
    model.forward(steps.next_batch([2, 9])[0], steps.cache)
    for counts in ([1, 4], [3, 2], [4, 1], [2, 3]):
        starts = list(steps.lengths)
        batch, _ = steps.next_batch([4, 4], padding=4)
        for seq, count in enumerate(counts):
            batch.token_ids[4 * seq + count : 4 * seq + 4] = 7
            steps.lengths[seq] = starts[seq] + count
        batch.counts[0] = 2
        batch = replace(batch, decode_tokens=4, max_decodes=2, max_chunks=0, chunks=())
        logits = model.logits(model.forward(batch, steps.cache)).split(4)
        model.accept(steps.cache, batch.rows, torch.tensor(counts, dtype=torch.int32))
        for own, truth, start, count in zip(logits, expected, starts, counts, strict=False):
            torch.testing.assert_close(own[:count], truth[start : start + count], atol=3e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_deterministic_logits_ignore_batch_and_chunks(checkpoint, dtype):
    model = load(checkpoint("qwen3_5"), mode=KernelMode.REFERENCE_DETERMINISTIC, dtype=dtype)
    prompts = [random_prompt(length) for length in (20, 9)]
    (alone,) = Steps(model, prompts[:1]).run([1])
    for num_tokens in ([20, 9], [7, 1], [1, 1]):
        assert torch.equal(Steps(model, prompts).run(num_tokens, padding=3)[0], alone)


@pytest.mark.parametrize("trunk", ["model", "model.language_model"])
@pytest.mark.parametrize(
    ("family", "name"), [("qwen3_5", "Qwen3_5ForCausalLM"), ("qwen3_5_moe", "Qwen3_5MoeForCausalLM")]
)
def test_the_language_model_loads_alone_and_beside_a_draft_layer(
    checkpoint, oracle, tmp_path, family, name, trunk
):
    folder = checkpoint(family)
    config = json.loads((folder / "config.json").read_text())["text_config"] | {"architectures": [name]}
    del config["layer_types"]  # it follows from the default interval
    (tmp_path / "config.json").write_text(json.dumps(config))
    stored = load_file(folder / "model.safetensors")
    tensors = {
        key.replace("model.language_model", trunk): t for key, t in stored.items() if "visual" not in key
    }
    save_file(tensors | {"mtp.fc.weight": torch.ones(64, 128)}, tmp_path / "model.safetensors")
    assert_matches(Steps(load(tmp_path), PROMPTS).run([90, 9]), oracle(folder))


def test_a_multimodal_checkpoint_may_tie_its_embeddings(checkpoint, oracle):
    folder = checkpoint("qwen3_5", tie_word_embeddings=True)
    assert_matches(Steps(load(folder), PROMPTS).run([90, 9]), oracle(folder))


def test_an_override_of_a_nested_field_keeps_the_others(checkpoint):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
    for overrides in ({"rope_parameters": yarn}, {"text_config": {"rope_parameters": yarn}}):
        shape = read_model_config(ModelSource("tiny", checkpoint("qwen3_5"), "", overrides))
        assert (shape.max_model_len, shape.vocab_size, len(shape.rope.frequencies)) == (8192, 512, 4)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"linear_num_value_heads": 6}, "linear_num_value_heads is 6"),
        ({"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim is 1"),
        ({"layer_types": ["linear_attention"]}, "4 names"),
        ({"layer_types": ["sliding_attention"] * 4}, "full_attention and linear_attention"),
        ({"linear_key_head_dim": 24}, "--device cpu"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_name(checkpoint, fields, named):
    with pytest.raises(StartupError, match=named):
        load(checkpoint("qwen3_next"), mode=KernelMode.FAST, **fields)


@pytest.mark.parametrize(("field", "value"), [("output_gate_type", "sigmoid"), ("attn_output_gate", False)])
def test_another_gate_is_refused(checkpoint, tmp_path, field, value):
    config = json.loads((checkpoint("qwen3_5") / "config.json").read_text())
    config["text_config"][field] = value
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=f"{field} is {value!r}"):
        load(tmp_path)


def test_switching_yarn_on_keeps_the_rotary_share(checkpoint, tmp_path):
    config = json.loads((checkpoint("qwen3_5") / "config.json").read_text())
    config["text_config"].pop("partial_rotary_factor", None)
    config["text_config"]["rope_parameters"]["partial_rotary_factor"] = 0.5
    (tmp_path / "config.json").write_text(json.dumps(config))
    overrides = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}
    rope = read_model_config(ModelSource("stretched", tmp_path, "", overrides)).rope
    assert 2 * len(rope.frequencies) == 0.5 * config["text_config"]["head_dim"]
