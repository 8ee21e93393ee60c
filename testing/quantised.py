"""Rewrites a checkpoint of any family in a quantised format, laid out as that format's own tool does.

    quantised, twin = quantise(checkpoint("qwen3"), tmp_path, "gptq-act-order")

kvrelay serves `quantised`. `twin` holds the same weights dequantised to float32, for the oracle.
"""

import json
import re
import shutil
import zlib
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

# What the published checkpoints leave alone: routers, gates and other thin matrices.
_KEPT = (
    r"\.(gate|shared_expert_gate|router(\.layer|\.proj)?|in_proj_(ba|a|b)|weights_proj|eh_proj"
    r"|embed_tokens|head)$"
)
STATIC_SCALE = 0.01
E2M1 = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def pack_words(nibbles, order=range(8)):
    """Eight values of the last dimension to each int32, lowest first."""
    eights = functional.pad(nibbles.long(), (0, -nibbles.shape[-1] % 8)).unflatten(-1, (-1, 8))
    return (eights[..., list(order)] << 4 * torch.arange(8, device=nibbles.device)).sum(-1).int()


def round_to_four_bits(weight, groups, *, symmetric):
    """Returns codes [out, in], and float16 scales and zeros [out, groups], given each column's group."""
    index, bounds = groups.expand_as(weight), weight.new_zeros(len(weight), int(groups.max()) + 1)
    low, high = (bounds.scatter_reduce(1, index, weight, way) for way in ("amin", "amax"))
    if symmetric:
        high = torch.maximum(high, -low)
        low = -high
    scales = ((high - low) / 15).clamp(min=1e-4).half()
    zeros = torch.full_like(low, 8) if symmetric else (-low / scales).round().clamp(0, 15)
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 15)
    return codes, scales, zeros


@dataclass(frozen=True)
class _Module:
    name: str
    weight: torch.Tensor
    size: int  # of a group, or of a tile's side
    seed: int  # the same for modules that share an input

    def four_bits(self, symmetric, act_order=False):
        columns = torch.arange(self.weight.shape[1])
        if act_order:
            columns = torch.randperm(len(columns), generator=torch.Generator().manual_seed(self.seed))
        groups = (columns // (self.size if self.size > 0 else len(columns))).to(self.weight.device)
        codes, scales, zeros = round_to_four_bits(self.weight, groups, symmetric=symmetric)
        return codes, scales, zeros, groups.int(), (codes - zeros[:, groups]) * scales[:, groups]


def _fp8(
    module, scale_name="weight_scale_inv", scale_dtype=torch.float32, by_row=False, flat=None, static=False
):
    (rows, columns), weight = module.weight.shape, module.weight
    height, width = (
        (rows, columns) if flat in ((), (1,)) else (1, columns) if by_row else (module.size, module.size)
    )
    padded = functional.pad(weight, (0, -columns % width, 0, -rows % height))
    scales = (
        padded.unflatten(1, (-1, width)).unflatten(0, (-1, height)).abs().amax((1, 3)).clamp(min=1e-6) / 448
    )
    scales = (scales.log2().ceil().exp2() if scale_dtype == torch.float8_e8m0fnu else scales).to(scale_dtype)
    each = scales.float().repeat_interleave(height, 0).repeat_interleave(width, 1)[:rows, :columns]
    codes = (weight / each).clamp(-448, 448).to(torch.float8_e4m3fn)
    extra = {"input_scale": torch.tensor(STATIC_SCALE)} if static else {}
    return {
        "weight": codes,
        scale_name: scales if flat is None else scales.view(flat),
        **extra,
    }, codes.float() * each


def _gptq(module, symmetric=True, act_order=False, first_format=True):
    codes, scales, zeros, groups, twin = module.four_bits(symmetric, act_order)
    qzeros = pack_words(zeros.T) - (0x11111111 if first_format else 0)
    return {"qweight": pack_words(codes).T, "qzeros": qzeros, "scales": scales.T, "g_idx": groups}, twin


def _awq(module):
    codes, scales, zeros, _, twin = module.four_bits(symmetric=False)
    qweight, qzeros = pack_words(codes.T, _AWQ_ORDER), pack_words(zeros.T, _AWQ_ORDER)
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, twin


def _w4a16(module, symmetric=True, act_order=False):
    codes, scales, zeros, groups, twin = module.four_bits(symmetric, act_order)
    tensors = {
        "weight_packed": pack_words(codes),
        "weight_scale": scales,
        "weight_shape": torch.tensor(codes.shape),
    }
    if not symmetric:
        tensors["weight_zero_point"] = pack_words(zeros.T).T
    if act_order:
        tensors["weight_g_idx"] = groups
    return tensors, twin


def round_to_fp4(weight, group_size):
    """MXFP4 with groups of 32, or NVFP4 with 16. Returns bytes, scales, a global scale and the twin."""
    groups = weight.unflatten(1, (-1, group_size))
    wanted = groups.abs().amax(2).clamp(min=1e-8) / 6
    whole = wanted.max() / 448 if group_size == 16 else wanted.new_ones(())
    if group_size == 16:
        scales = (wanted / whole).clamp(2**-9, 448).to(torch.float8_e4m3fn)
    else:
        scales = wanted.log2().ceil().exp2().to(torch.float8_e8m0fnu)
    each, values = scales.float()[..., None], torch.tensor(E2M1, device=weight.device)
    sizes = torch.bucketize((groups / each / whole).abs(), (values[1:] + values[:-1]) / 2, out_int32=True)
    codes = (sizes + 8 * (groups < 0)).flatten(1).byte()
    twin = (values[sizes] * groups.sign() * each).flatten(1)
    return codes[:, 0::2] | codes[:, 1::2] << 4, scales, whole, twin


def _modelopt_nvfp4(module):
    codes, scales, whole, twin = round_to_fp4(module.weight, 16)
    tensors = {"weight": codes, "weight_scale": scales, "weight_scale_2": whole}
    return tensors | {"input_scale": torch.tensor(STATIC_SCALE)}, twin * whole


def _modelopt_mixed(module):
    if "attn" in module.name:
        return _fp8(module, scale_name="weight_scale", flat=(), static=True)
    return _modelopt_nvfp4(module)


def _compressed_nvfp4(module):
    codes, scales, whole, twin = round_to_fp4(module.weight, 16)
    divisor = 1 / whole[None]
    tensors = {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": divisor}
    return tensors | {"input_global_scale": torch.tensor([1 / STATIC_SCALE])}, twin * (1 / divisor)


def _compressed_mxfp4(module):
    codes, scales, _, twin = round_to_fp4(module.weight, 32)
    return {"weight_packed": codes, "weight_scale": scales.view(torch.uint8)}, twin


def _fp8_with_fp4_experts(module):
    """DeepSeek-V4's."""
    if not re.search(r"expert(s\.)?\d", module.name):
        return _fp8(module, scale_dtype=torch.float8_e8m0fnu)
    codes, scales, _, twin = round_to_fp4(module.weight, 32)
    return {"weight": codes.view(torch.int8), "weight_scale_inv": scales}, twin


def _stacked_mxfp4(name, tensor, device):
    """gpt-oss's, from [experts, in, out], which is rounded in place. Its other modules are left alone."""
    if tensor.ndim != 3:
        return {name: tensor}
    blocks, exponents = [], []
    for weight in tensor.mT:
        codes, scales, _, twin = round_to_fp4(weight.to(device).float().contiguous(), 32)
        blocks.append(codes.unflatten(1, (-1, 16)).cpu())
        exponents.append(scales.view(torch.uint8).cpu())
        weight.copy_(twin)
    return {f"{name}_blocks": torch.stack(blocks), f"{name}_scales": torch.stack(exponents)}


def _fp8_config(size, kept, **fields):
    return {
        "quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic",
        "weight_block_size": [size, size], "modules_to_not_convert": kept, **fields,
    }  # fmt: skip


def _modelopt_config(size, kept, **fields):
    return {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN", "ignore": kept, **fields}


def _gptq_config(size, kept, **fields):
    return {
        "quant_method": "gptq", "bits": 4, "group_size": size, "sym": True, "desc_act": False,
        "checkpoint_format": "gptq", "dynamic": {f"-:{re.escape(name)}": {} for name in kept},
        **fields,
    }  # fmt: skip


def _awq_config(size, kept):
    return {
        "quant_method": "awq", "bits": 4, "group_size": size, "version": "gemm", "zero_point": True,
        "modules_to_not_convert": kept,
    }  # fmt: skip


def _compressed_config(size, kept, inputs=None, **fields):
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "symmetric": True, **fields}
    kind = "pack" if weights["type"] == "int" else "float"
    if weights["strategy"] == "block":
        weights["block_structure"] = [size, size]
    elif "group_size" in weights:
        kind = "nvfp4-pack" if weights["group_size"] == 16 else "mxfp4-pack"
    elif size < 0 and weights["strategy"] == "group":
        weights["strategy"] = "channel"
    elif weights["strategy"] == "group":
        weights["group_size"] = size
    return {
        "quant_method": "compressed-tensors", "quantization_status": "compressed", "ignore": kept,
        "format": f"{kind}-quantized",
        "config_groups": {"all": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}},
    }  # fmt: skip


@dataclass(frozen=True)
class Format:
    write: object
    describe: object
    fields: dict = field(default_factory=dict)


_compressed_fp8 = partial(_fp8, scale_name="weight_scale", scale_dtype=torch.bfloat16)
_FLOAT8 = {"type": "float", "num_bits": 8}
_NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
_MIXED_LAYERS = {
    "model.layers.0.self_attn.q_proj": {"quant_algo": "FP8"},
    "model.layers.0.mlp.up_proj": {"quant_algo": "NVFP4", "group_size": 16},
}
FORMATS = {
    "fp8": Format(_fp8, _fp8_config),
    "fp8-ue8m0": Format(partial(_fp8, scale_dtype=torch.float8_e8m0fnu), _fp8_config, {"scale_fmt": "ue8m0"}),
    "fp8-static": Format(
        partial(_fp8, scale_name="weight_scale", flat=(), static=True),
        _fp8_config,
        {"activation_scheme": "static", "weight_block_size": None},
    ),
    "modelopt-fp8": Format(
        partial(_fp8, scale_name="weight_scale", by_row=True, flat=(-1,)), _modelopt_config
    ),
    "compressed-fp8-static": Format(
        partial(_compressed_fp8, flat=(1,), static=True),
        _compressed_config,
        _FLOAT8 | {"strategy": "tensor", "inputs": _FLOAT8 | {"dynamic": False}},
    ),
    "gptq": Format(_gptq, _gptq_config),
    "gptq-qwen": Format(partial(_gptq, first_format=False), _gptq_config),  # Qwen3.5's: 8s in place of 7s
    "gptq-act-order": Format(
        partial(_gptq, symmetric=False, act_order=True), _gptq_config, {"sym": False, "desc_act": True}
    ),
    "gptq-v2": Format(
        partial(_gptq, symmetric=False, first_format=False),
        _gptq_config,
        {"sym": False, "checkpoint_format": "gptq_v2"},
    ),
    "awq": Format(_awq, _awq_config),
    "w4a16": Format(_w4a16, _compressed_config),
    "w4a16-act-order": Format(
        partial(_w4a16, symmetric=False, act_order=True),
        _compressed_config,
        {"symmetric": False, "actorder": "group"},
    ),
    "compressed-fp8": Format(_compressed_fp8, _compressed_config, _FLOAT8 | {"strategy": "block"}),
    "compressed-fp8-rows": Format(
        partial(_compressed_fp8, by_row=True), _compressed_config, _FLOAT8 | {"strategy": "channel"}
    ),
    "modelopt-nvfp4": Format(_modelopt_nvfp4, _modelopt_config, {"quant_algo": "NVFP4", "group_size": 16}),
    "modelopt-mixed": Format(
        _modelopt_mixed,
        _modelopt_config,
        {"quant_algo": "MIXED_PRECISION", "quantized_layers": _MIXED_LAYERS},
    ),
    "compressed-nvfp4": Format(_compressed_nvfp4, _compressed_config, _NVFP4 | {"inputs": _NVFP4}),
    "compressed-mxfp4": Format(_compressed_mxfp4, _compressed_config, {"type": "float", "group_size": 32}),
    "fp8-fp4-experts": Format(
        _fp8_with_fp4_experts, _fp8_config, {"scale_fmt": "ue8m0", "expert_dtype": "fp4"}
    ),
}


def quantise_module(name, weight, format_name, size):
    """The tensors that stand for `name.weight`, and the float32 weight that they decode to."""
    parent, _, leaf = name.rpartition(".")
    seed = zlib.crc32(f"{parent} {leaf in ('o_proj', 'out_proj', 'down_proj')}".encode())
    tensors, twin = FORMATS[format_name].write(_Module(name, weight.float(), size, seed))
    return {f"{name}.{suffix}": tensor.contiguous().cpu() for suffix, tensor in tensors.items()}, twin


def quantisation_config(format_name, size, kept=("lm_head",)):
    if format_name == "mxfp4":
        return {"quant_method": "mxfp4", "modules_to_not_convert": list(kept)}
    return FORMATS[format_name].describe(size, list(kept), **FORMATS[format_name].fields)


def quantise(source: Path, folder: Path, format_name: str, *, size=32, keep=None, device="cpu"):
    """Returns the quantised checkpoint's folder and its twin's. `keep` matches modules to leave alone.

    `format_name` is one of FORMATS, or "mxfp4" for gpt-oss.
    """
    stored, twin, kept = {}, {}, ["lm_head"]
    for shard in sorted(source.glob("*.safetensors")):
        # save_pretrained calls Kimi's layers blocks, which no quantised checkpoint does.
        twin |= {
            name.replace("model.blocks.", "model.layers."): held for name, held in load_file(shard).items()
        }
    for name, tensor in twin.items():
        if format_name == "mxfp4":
            stored |= _stacked_mxfp4(name, tensor, device)
            continue
        modules = _linear_modules(name, tensor)
        if not modules:
            stored[name] = tensor
        for module, weight in modules.items():
            if re.search(_KEPT, module) or (keep and re.search(keep, module)):
                stored[f"{module}.weight"] = weight.clone()
                kept.append(module)
            else:
                tensors, decoded = quantise_module(module, weight.to(device), format_name, size)
                stored |= tensors
                weight.copy_(decoded)
    assert stored.keys() != twin.keys(), "nothing was quantised"

    config = json.loads((source / "config.json").read_text())
    scheme = {"quantization_config": quantisation_config(format_name, size, kept)}
    for path, tensors, fields in (
        (folder / format_name, stored, scheme),
        (folder / f"{format_name}-twin", twin, {}),
    ):
        shutil.copytree(source, path, ignore=shutil.ignore_patterns("*.safetensors*"))
        save_file(tensors, path / "model.safetensors", {"format": "pt"})
        (path / "config.json").write_text(json.dumps(config | fields))
    return folder / format_name, folder / f"{format_name}-twin"


def _linear_modules(name, tensor):
    """Views of a tensor by module. Quantised checkpoints name each expert, where plain ones may not."""
    parent, _, leaf = name.rpartition(".")
    if ".layers." not in name or "visual" in name:
        return {}
    if leaf == "weight" and tensor.ndim == 2:
        return {parent: tensor}
    parts = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}.get(leaf)
    return {
        f"{parent}.{expert}.{part}": weight
        for expert, fused in enumerate(tensor if parts else ())
        for part, weight in zip(parts, fused.chunk(len(parts)), strict=True)
    }
