import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay_core.config import EngineConfig, ModelSource
from kvrelay_core.errors import StartupError
from kvrelay_engine.distributed.mesh import connect_mesh
from kvrelay_engine.layers.mamba import MambaMixer
from kvrelay_engine.models import read_model_config
from kvrelay_kernels.mode import KernelMode
from kvrelay_kernels.quantised import Quantised
from testing.checkpoints import random_prompt
from testing.meshes import on_ranks
from testing.model_steps import Steps, load
from testing.quantised import quantise

PROMPTS = [random_prompt(length) for length in (90, 9)]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
slow = pytest.mark.slow


def assert_matches(results, oracle):
    for prompt, logits in zip(PROMPTS, results, strict=True):
        torch.testing.assert_close(logits, oracle.logits(prompt), atol=3e-4, rtol=0)


def with_config(source, folder, *dropped, **fields):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((source / "config.json").read_text()) | fields
    kept = {name: value for name, value in config.items() if name not in dropped}
    (folder / "config.json").write_text(json.dumps(kept))
    return folder


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("nemotron_h", {"tensor_parallel_size": 2}),
        ("nemotron_latent", {"tensor_parallel_size": 4, "expert_parallel": True}),
        # The first stage has no attention, and the last no recurrent layer.
        ("nemotron_h", {"pipeline_parallel_size": 2}),
        pytest.param("nemotron_latent", {"tensor_parallel_size": 2}, marks=slow),
        pytest.param("nemotron_latent", {"data_parallel_size": 2, "expert_parallel": True}, marks=slow),
        pytest.param(
            "nemotron_latent",
            {"data_parallel_size": 2, "tensor_parallel_size": 2, "expert_parallel": True},
            marks=slow,
        ),
    ],
    ids=str,
)
def test_ranks_give_transformers_logits(checkpoint, oracle, family, layout):
    folder = checkpoint(family)
    results = on_ranks(
        lambda mesh: Steps(load(folder, mesh=mesh), PROMPTS, mesh=mesh).run([70, 1], 3), **layout
    )
    assert_matches(results[-1], oracle(folder))


@pytest.mark.parametrize(
    ("layout", "named"),
    [
        ({"tensor_parallel_size": 4}, "2 groups of Mamba heads.*--tensor-parallel-size that divides 2"),
        ({"pipeline_parallel_size": 2, "pipeline_layers": (4, 1)}, "stage 1 would have only feed-forward"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused(checkpoint, layout, named):
    config = EngineConfig(**layout)
    mesh = connect_mesh(config, config.num_ranks - 1, connect=lambda *_: None)
    with pytest.raises(StartupError, match=named):
        load(checkpoint("nemotron_h"), mesh=mesh)


def test_a_dense_model_may_have_other_biases(checkpoint, oracle):
    options = {"use_bias": True, "mlp_bias": True, "use_conv_bias": False, "conv_kernel": 2}
    kinds = ["linear_attention", "mlp", "full_attention", "linear_attention"]
    folder = checkpoint("nemotron_h", layers_block_type=kinds, **options)
    results = on_ranks(
        lambda mesh: Steps(load(folder, mesh=mesh), PROMPTS, mesh=mesh).run([70, 1]), tensor_parallel_size=2
    )
    assert_matches(results[-1], oracle(folder))


@pytest.mark.parametrize("trunk", ["backbone", "model"])
def test_the_published_config_and_both_names_of_the_decoder_load(checkpoint, oracle, tmp_path, trunk):
    source = checkpoint("nemotron_h")
    published = {
        "hybrid_override_pattern": "MEM*-",
        "num_hidden_layers": 5,
        "time_step_limit": [0.0, torch.inf],
    }
    folder = with_config(source, tmp_path, "layers_block_type", **published)
    stored = load_file(source / "model.safetensors")
    assert {"backbone.embeddings.weight", "backbone.layers.1.mixer.experts.7.up_proj.weight"} <= stored.keys()
    tensors = {name.replace("backbone", trunk): tensor for name, tensor in stored.items()}
    save_file(tensors | {"mtp.layers.0.enorm.weight": torch.ones(64)}, folder / "model.safetensors")
    assert_matches(Steps(load(folder), PROMPTS).run([90, 9]), oracle(source))


# As published, whole modules are left in 16 bits: here a Mamba layer, and a half of the shared expert.
KEPT = r"layers\.0\.mixer\.|shared_experts\.up_proj|fc2"


@pytest.mark.parametrize(
    ("family", "scheme"),
    [("nemotron_latent", "modelopt-nvfp4"), pytest.param("nemotron_h", "fp8-static", marks=slow)],
)
def test_quantised_ranks_give_the_dequantised_logits(checkpoint, oracle, tmp_path, family, scheme):
    folder, twin = quantise(checkpoint(family), tmp_path, scheme, keep=KEPT)
    results = on_ranks(
        lambda mesh: Steps(load(folder, mesh=mesh), PROMPTS, mesh=mesh).run([70, 9]), tensor_parallel_size=2
    )
    assert_matches(results[-1], oracle(twin))


@slow
@pytest.mark.parametrize(
    ("family", "scheme"), [("nemotron_h", "modelopt-nvfp4"), ("nemotron_latent", "fp8-static")]
)
def test_the_triton_kernels_keep_each_module_in_its_format(checkpoint, oracle, tmp_path, family, scheme):
    folder, twin = quantise(checkpoint(family), tmp_path, scheme, keep=KEPT)
    model, prompt = load(folder, mode=KernelMode.FAST, device=DEVICE), random_prompt(4)
    mixers = [layer for layer in model.modules() if isinstance(layer, MambaMixer)]
    assert [isinstance(mixer.in_proj.weights.weight, Quantised) for mixer in mixers] == [False, True]
    (logits,) = Steps(model, [prompt], DEVICE).run([3])
    torch.testing.assert_close(logits, oracle(twin).logits(prompt), atol=2e-3, rtol=0)


def test_the_tiny_checkpoint_remembers_its_state(checkpoint, oracle):
    """Otherwise no test would notice a snapshot that was lost."""
    folder, prompt = checkpoint("nemotron_h"), random_prompt(200)
    steps = Steps(model := load(folder), [prompt])
    with torch.inference_mode():
        model.forward(steps.next_batch([100])[0], steps.cache)
        steps.cache[[spec.entry.name for spec in model.cache_specs].index("ssm state")].zero_()
    (logits,) = steps.run([100])
    assert (logits[-1] - oracle(folder).logits(prompt)[-1]).abs().max() > 0.3


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=slow)])
def test_deterministic_logits_ignore_batch_and_chunks(checkpoint, dtype):
    model = load(checkpoint("nemotron_latent"), mode=KernelMode.REFERENCE_DETERMINISTIC, dtype=dtype)
    prompts = [random_prompt(length) for length in (20, 9)]
    (alone,) = Steps(model, prompts[:1]).run([1])
    for num_tokens in ([20, 9], [7, 1]):
        assert torch.equal(Steps(model, prompts).run(num_tokens, padding=3)[0], alone)


@slow
@pytest.mark.parametrize(
    ("family", "mode"), [("nemotron_h", KernelMode.FAST), ("nemotron_latent", KernelMode.DETERMINISTIC)]
)
def test_the_triton_kernels_give_transformers_logits(checkpoint, oracle, family, mode):
    folder, prompts = checkpoint(family), [random_prompt(11), random_prompt(2)]
    model = load(folder, mode=mode, dtype=torch.float16, device=DEVICE)
    for prompt, logits in zip(prompts, Steps(model, prompts, DEVICE).run([9, 1], padding=1), strict=True):
        exact = oracle(folder).logits(prompt)
        assert (logits - exact).norm() < 0.02 * exact.norm()


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"layers_block_type": ["mamba", "conv"]}, "layers_block_type is"),
        ({"layers_block_type": None, "hybrid_override_pattern": "MG"}, "hybrid_override_pattern is 'MG'"),
        ({"layers_block_type": ["mamba", "mlp"]}, "at least one attention layer"),
        ({"num_hidden_layers": 3}, r"the length of layers_block_type \(5\)"),
        ({"mamba_num_heads": 5}, "mamba_num_heads is 5"),
        ({"mamba_n_groups": 5}, r"n_groups \(5\)"),
        ({"mamba_hidden_act": "gelu"}, "mamba_hidden_act is 'gelu'"),
        ({"mlp_hidden_act": "silu"}, "only relu2"),
        ({"time_step_limit": [0.0, 1.0]}, "time_step_limit is"),
        ({"sliding_window": 64}, "sliding_window is 64"),
        ({"mlp_bias": True}, "mlp_bias is True"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_name(checkpoint, tmp_path, fields, named):
    folder = with_config(checkpoint("nemotron_h"), tmp_path, **fields)
    with pytest.raises(StartupError, match=named):
        read_model_config(ModelSource("tiny", folder, ""))


@pytest.mark.parametrize("fields", [{"mamba_head_dim": 24}, {"ssm_state_size": 48}])
def test_sizes_that_the_gpu_kernels_lack_are_refused(checkpoint, fields):
    with pytest.raises(StartupError, match="--device cpu"):
        load(checkpoint("nemotron_h"), mode=KernelMode.FAST, **fields)
