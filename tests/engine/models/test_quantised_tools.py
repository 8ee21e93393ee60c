"""Checkpoints that the formats' own tools wrote, against what those tools say that the weights are.

Tests skip if their tool is missing: `pip install compressed-tensors auto-round nvidia-modelopt`.
"""

import copy
import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from testing.checkpoints import random_prompt
from testing.model_steps import Steps, load
from testing.oracle import Oracle
from testing.quantised import quantisation_config, quantise_module, round_to_four_bits

GROUP = 32


def assert_same_logits(folder, oracle):
    prompt = random_prompt(20)
    (logits,) = Steps(load(folder), [prompt]).run([20])
    torch.testing.assert_close(logits, oracle.logits(prompt), atol=3e-4, rtol=0)


def rewrite(source, folder, scheme, convert):
    """`convert(weight)` returns a module's tensors and its dequantised weight. The oracle gets those."""
    oracle, tensors = Oracle(source), load_file(source / "model.safetensors")
    for name, module in oracle.model.named_modules():
        if name.endswith("_proj"):
            stored, module.weight.data = convert(tensors.pop(f"{name}.weight"))
            tensors |= {f"{name}.{key}": tensor.contiguous() for key, tensor in stored.items()}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))
    return oracle


def as_linear(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight
    return linear


@pytest.mark.parametrize("scale_format", ["float", "ue8m0"])
def test_fp8_from_transformers(checkpoint, tmp_path, scale_format):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=(16, GROUP), scale_fmt=scale_format)
    tool = SimpleNamespace(quantization_config=config)

    def convert(weight):
        stored = Fp8Quantize(tool).convert({"module.weight": weight})
        codes, scales = stored["module.weight"], stored["module.weight_scale_inv"]
        twin = Fp8Dequantize(tool)._dequantize_one(codes, scales, torch.float32)
        return {"weight": codes, "weight_scale_inv": scales}, twin

    assert_same_logits(tmp_path, rewrite(checkpoint("llama"), tmp_path, config.to_dict(), convert))


def test_deepseeks_fp4_is_written_here_as_transformers_reads_it():
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    stored, twin = quantise_module("experts.0", torch.randn(16, 64), "fp8-fp4-experts", GROUP)
    tool = Fp8Dequantize(SimpleNamespace(quantization_config=FineGrainedFP8Config(scale_fmt="ue8m0")))
    assert torch.equal(tool._dequantize_one(*stored.values(), torch.float32), twin)


def rounded(weight):
    """Zero points are at least 1, which is all that AutoRound can store in GPTQ's first format."""
    groups = torch.arange(weight.shape[1]) // GROUP
    codes, scales, zeros = round_to_four_bits(weight, groups, symmetric=False)
    zeros = zeros.clamp(min=1)
    return (codes - zeros[:, groups]) * scales[:, groups], scales.float(), zeros


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format_name", "module"), [("gptq", "qlinear_torch_zp"), ("gptq-v2", "qlinear_torch")]
)
def test_gptq_from_auto_round(checkpoint, tmp_path, format_name, module):
    tool = pytest.importorskip(f"auto_round_extension.torch.{module}")

    def convert(weight):
        twin, scales, zeros = rounded(weight)
        packed = tool.QuantLinear(4, GROUP, *weight.shape[::-1], bias=True, g_idx=True)
        packed.device = "cpu"  # as its exporter sets it
        packed.pack(as_linear(twin), scales, zeros, device="cpu")
        return packed.state_dict(), twin

    scheme = quantisation_config(format_name, GROUP)
    assert_same_logits(tmp_path, rewrite(checkpoint("llama"), tmp_path, scheme, convert))


@pytest.mark.slow
def test_awq_from_auto_round(checkpoint, tmp_path):
    tool = pytest.importorskip("auto_round.export.export_to_awq.utils")

    def convert(weight):
        twin, scales, zeros = rounded(weight)
        packed = tool.WQLinear_GEMM.from_linear(as_linear(twin), 4, GROUP, False, scales.T, zeros.T, "cpu")
        return packed.state_dict(), twin

    scheme = quantisation_config("awq", GROUP)
    assert_same_logits(tmp_path, rewrite(checkpoint("llama"), tmp_path, scheme, convert))


@pytest.mark.slow
@pytest.mark.parametrize(
    "preset", ["W4A16", "W4A16_ASYM", "FP8_BLOCK", "FP8_DYNAMIC", "NVFP4", "NVFP4A16", "MXFP4"]
)
def test_a_whole_model_from_compressed_tensors(checkpoint, tmp_path, preset):
    tool = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import apply_quantization_config
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    source = checkpoint("llama", hidden_size=256, intermediate_size=384)
    model, oracle = Oracle(source).model, Oracle(source)
    config = tool.QuantizationConfig(
        config_groups={preset: ["Linear"]}, ignore=["lm_head", r"re:.*1\.mlp\..*"]
    )
    apply_quantization_config(model, config)
    for name, module in model.named_modules():
        if scheme := getattr(module, "quantization_scheme", None):
            weight, (rows, columns) = module.weight.data, module.weight_scale.shape
            tiles = weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
            whole = None
            if hasattr(module, "weight_global_scale"):
                whole = module.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
            scales, zeros = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), scheme.weights, whole)
            module.weight_scale.data = scales
            if hasattr(module, "weight_zero_point"):
                module.weight_zero_point.data = zeros
            oracle.model.get_submodule(name).weight.data = fake_quantize(
                weight, scales, zeros, scheme.weights, whole
            )
    compressor = tool.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_file(
        {name: tensor.contiguous() for name, tensor in model.state_dict().items()},
        tmp_path / "model.safetensors",
    )
    shutil.copy(source / "config.json", tmp_path)
    compressor.update_config(tmp_path)
    assert_same_logits(tmp_path, oracle)


def as_modelopt_reads(tensors, name, like):
    from modelopt.torch.quantization import qtensor

    codes, scales = tensors[f"{name}.weight"], tensors.get(f"{name}.weight_scale")
    if scales is None:
        return codes
    if codes.dtype == torch.uint8:
        kind = qtensor.MXFP4QTensor if scales.dtype == torch.uint8 else qtensor.NVFP4QTensor
        blocks = {-1: like.shape[1] // scales.shape[1]}
    elif scales.ndim == 4:
        kind, blocks, scales = qtensor.FP8QTensor, {-1: 128, -2: 128}, scales[:, 0, :, 0]
    else:
        kind, blocks = qtensor.MXFP8QTensor if scales.dtype == torch.uint8 else qtensor.FP8QTensor, None
    whole = tensors.get(f"{name}.weight_scale_2")
    weight = kind(like.shape, like.dtype, codes).dequantize(
        scale=scales, double_scale=whole, block_sizes=blocks
    )
    assert 0 < (weight - like).norm() < 0.2 * like.norm()
    return weight


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        *(("llama", name) for name in ("NVFP4_DEFAULT", "W4A16_NVFP4", "MXFP4_DEFAULT", "mixed")),
        *(("llama", name) for name in ("FP8_DEFAULT", "FP8_2D_BLOCKWISE_WEIGHT_ONLY", "MXFP8_DEFAULT")),
        ("qwen3_moe", "NVFP4_DEFAULT"),
    ],
)
def test_a_whole_model_from_modelopt(checkpoint, tmp_path, family, recipe):
    tool = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint

    settings = copy.deepcopy(getattr(tool, f"{recipe}_CFG", tool.NVFP4_DEFAULT_CFG))
    if recipe == "mixed":  # FP8 for attention and its cache, and one MLP left alone
        settings["quant_cfg"] += [
            {
                "quantizer_name": "*self_attn.*_proj.*[tu]_quantizer",
                "cfg": {"num_bits": (4, 3), "axis": None},
            },
            {"quantizer_name": "*self_attn.*output_quantizer", "enable": False},
            {"quantizer_name": "*layers.1.mlp.*", "enable": False},
            *tool.FP8_KV_CFG["quant_cfg"],
        ]
    source, exported = checkpoint(family, hidden_size=256, intermediate_size=384), tmp_path / "exported"
    model = tool.quantize(Oracle(source).model, settings, lambda model: model(torch.arange(200)[None]))
    export_hf_checkpoint(model, export_dir=exported)

    stored, plain = (
        {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
        for folder in (exported, source)
    )
    for name in (name.removesuffix(".weight") for name in plain if name.endswith("_proj.weight")):
        plain[f"{name}.weight"] = as_modelopt_reads(stored, name, plain[f"{name}.weight"])
    twin = shutil.copytree(source, tmp_path / "twin", ignore=shutil.ignore_patterns("*.safetensors*"))
    save_file(plain, twin / "model.safetensors", {"format": "pt"})
    # Each of its two descriptions is enough.
    described = (exported / "hf_quant_config.json").rename(tmp_path / "hf_quant_config.json")
    assert_same_logits(exported, Oracle(twin))
    shutil.copy(source / "config.json", exported)
    shutil.copy(described, exported)
    assert_same_logits(exported, Oracle(twin))
    if recipe == "mixed":
        model = load(exported, kv_dtype=torch.float8_e4m3fn)
        assert (model.config.quantization.bits, model.config.quantization.fp8_kv) == ({4, 8}, True)
        wanted = [stored[f"model.layers.0.self_attn.{kind}_proj.{kind}_scale"].item() for kind in "kv"]
        scales = next(value for name, value in model.named_parameters() if name.endswith("kv_scales"))
        assert scales[:, 0].tolist() == wanted
