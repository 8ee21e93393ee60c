"""Reads a config's quantization_config, and refuses what is not supported.

Which modules are quantised is not read: the tensors show that, however a tool spells its exclusions.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvrelay_core.errors import StartupError
from kvrelay_kernels.quantised.fp4 import MXFP4_GROUP, NVFP4_GROUP

WHOLE = -1  # as a size: all of that dimension shares a scale
_BY_TENSOR_OR_CHANNEL = (WHOLE, WHOLE), (1, WHOLE)
# ModelOpt's quant_algo. For FP8, the rows and columns that share a scale; for 4-bit floats, the group's size.
_MODELOPT_FP8 = {
    "fp8": _BY_TENSOR_OR_CHANNEL,
    "fp8_per_channel_per_token": _BY_TENSOR_OR_CHANNEL,
    "fp8_pb_wo": ((128, 128),),
    "mxfp8": ((1, 32),),
}
_MODELOPT_FP4 = {
    "nvfp4": NVFP4_GROUP,
    "w4a16_nvfp4": NVFP4_GROUP,
    "mxfp4": MXFP4_GROUP,
    "w4a16_mxfp4": MXFP4_GROUP,
}
_COMPRESSED_FORMATS = (
    "pack-quantized", "float-quantized", "naive-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized",
    "mixed-precision",
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class QuantizationConfig:
    method: str  # fp8, mxfp4, modelopt, gptq, awq or compressed-tensors
    # The rows and columns that share a scale. Modules may differ, and the shape of their scales tells.
    tiles: tuple[tuple[int, int], ...]
    bits: frozenset[int] = frozenset({4})  # of the quantised modules; none if only KV is calibrated
    fp8_activations: bool = False  # the FP8 modules were made to take FP8 activations
    static_activations: bool = False  # and some store a scale for them
    zeros_less_one: bool = False  # GPTQ's first format stores each zero point minus one
    needs_zeros: bool = False  # no module is symmetric, so each must store its zero points
    needs_order: bool = False  # every module has act-order, so each must store its columns' groups
    symmetric: bool = False  # GPTQ says so of every module, and stores zero points all the same
    fp8_kv: bool = False  # it was calibrated for an FP8 KV cache


@dataclass(frozen=True, slots=True)
class _Settings:
    model_name: str
    method: str
    fields: Mapping[str, Any]

    def require(self, name: str, *allowed: object, default: object = None) -> Any:
        value = self.fields.get(name, default)
        value = value.lower() if isinstance(value, str) else value
        if value == "none" and None in allowed:  # as some of ModelOpt's files spell null
            return None
        if value not in allowed:
            raise self.refusal(name, " or ".join("none" if one is None else str(one) for one in allowed))
        return value

    def forbid(self, *names: str) -> None:
        for name in names:
            if self.fields.get(name):
                raise self.refusal(name, "none")

    def group(self, default: object = None) -> tuple[int, int]:
        size = self.fields.get("group_size", default)
        if type(size) is not int or (size < 1 and size != WHOLE):
            raise self.refusal("group_size", "a positive integer or -1")
        return 1, size

    def tile(self, name: str) -> tuple[int, int]:
        match self.fields.get(name):
            case [int(rows), int(columns)] if min(rows, columns) > 0:
                return rows, columns
        raise self.refusal(name, "two positive integers")

    def within(self, name: str) -> "_Settings":
        fields = self.fields.get(name) or {}
        if not isinstance(fields, dict):
            raise self.refusal(name, "a JSON object")
        return _Settings(self.model_name, self.method, fields)

    def refusal(self, name: str, supported: str) -> StartupError:
        found = repr(self.fields[name]) if name in self.fields else "missing"
        return StartupError(
            f"{self.model_name} is quantised with {self.method}, and its {name} is {found}, which is not "
            f"supported: it must be {supported}. Use another checkpoint of the model."
        )


def read_quantization(model_name: str, config: Mapping[str, Any]) -> QuantizationConfig | None:
    fields = config.get("quantization_config") or config.get("quantization")
    if not fields:
        return None
    method = _method(fields) if isinstance(fields, dict) else str(fields)
    if not isinstance(fields, dict) or method not in _READERS:
        raise StartupError(
            f"{model_name} is quantised ({method}), which is not supported. Use an unquantised checkpoint, "
            f"or one whose quantization_config has one of these as its quant_method: {', '.join(_READERS)}."
        )
    # DeepSeek-V4 says beside its quantization_config what its experts are.
    fields = {"expert_dtype": config.get("expert_dtype"), **fields}
    return _READERS[method](_Settings(model_name, method, fields))


def is_modelopt(fields: object) -> bool:
    return isinstance(fields, dict) and _method(fields) == "modelopt"


def _method(fields: Mapping[str, Any]) -> str:
    """ModelOpt's older releases name no method, and serving engines have suffixed its name."""
    named = fields.get("quant_method")
    if named is None and fields.keys() & {"quant_algo", "kv_cache_quant_algo", "quantization"}:
        return "modelopt"
    return "modelopt" if str(named).startswith("modelopt") else str(named or fields)


def _fp8(settings: _Settings) -> QuantizationConfig:
    settings.require("fmt", "e4m3", "float8_e4m3fn", default="e4m3")
    scheme = settings.require("activation_scheme", "dynamic", "static", default="dynamic")
    settings.require("scale_fmt", None, "float", "ue8m0")
    in_blocks = settings.fields.get("weight_block_size") is not None
    tiles = (settings.tile("weight_block_size"),) if in_blocks else _BY_TENSOR_OR_CHANNEL
    bits = frozenset({4, 8} if settings.require("expert_dtype", None, "fp8", "fp4") == "fp4" else {8})
    if "quantized_layers" in settings.fields:  # ModelOpt has requantised some modules
        bits |= _modelopt(settings).bits
    return QuantizationConfig("fp8", tiles, bits, fp8_activations=True, static_activations=scheme == "static")


def _mxfp4(settings: _Settings) -> QuantizationConfig:
    return QuantizationConfig("mxfp4", ())


def _modelopt(settings: _Settings) -> QuantizationConfig:
    if "quantization" in settings.fields:  # as hf_quant_config.json nests it
        settings = settings.within("quantization")
    fp8_kv = settings.require("kv_cache_quant_algo", None, "fp8") == "fp8" or _has_fp8_kv(settings)
    each = [settings]
    if fp8_kv and settings.fields.get("quant_algo") is None:
        each = []
    elif (
        settings.require("quant_algo", *_MODELOPT_FP8, *_MODELOPT_FP4, "mixed_precision") == "mixed_precision"
    ):
        layers = settings.within("quantized_layers")
        if not (each := [layers.within(name) for name in layers.fields]):
            raise settings.refusal("quantized_layers", "the quant_algo of each quantised module")
    algorithms = set(map(_modelopt_algorithm, each))
    return QuantizationConfig(
        "modelopt",
        tuple(tile for name, tiles in _MODELOPT_FP8.items() if name in algorithms for tile in tiles),
        frozenset(4 if name in _MODELOPT_FP4 else 8 for name in algorithms),
        fp8_activations=bool(algorithms & {"fp8", "fp8_per_channel_per_token"}),
        static_activations="fp8" in algorithms,
        fp8_kv=fp8_kv,
    )


def _modelopt_algorithm(module: _Settings) -> str:
    algorithm: str = module.require("quant_algo", *_MODELOPT_FP8, *_MODELOPT_FP4)
    module.forbid("has_zero_point", "pre_quant_scale")
    size = _MODELOPT_FP4.get(algorithm) or _MODELOPT_FP8[algorithm][0][1]
    if size != WHOLE and module.fields.get("group_size") is not None:
        module.require("group_size", size)
    return algorithm


def _has_fp8_kv(settings: _Settings) -> bool:
    if isinstance(settings.fields.get("kv_cache_scheme"), str):  # ModelOpt's name for it
        return settings.require("kv_cache_scheme", None, "fp8") is not None
    if (cache := settings.within("kv_cache_scheme")).fields:
        cache.require("type", "float", default="int")
        cache.require("num_bits", 8, default=8)
    return bool(cache.fields)


def _gptq(settings: _Settings) -> QuantizationConfig:
    settings.require("bits", 4)
    settings.require("pack_dtype", "int32", default="int32")
    settings.forbid("is_marlin_format", "adapter", "rotation")
    key = "checkpoint_format" if "checkpoint_format" in settings.fields else "format"
    layout = settings.require(key, "gptq", "gptq_v2", default="gptq")
    tiles, dynamic = [settings.group()], settings.within("dynamic")
    rules = [dynamic.within(pattern) for pattern in dynamic.fields if not pattern.startswith("-:")]
    for rule in rules:
        rule.require("bits", 4, default=4)
        tiles.append(rule.group(default=tiles[0][1]))

    def everywhere(name: str, default: bool) -> bool:
        overrides = (rule.fields.get(name, True) for rule in rules)
        return bool(settings.fields.get(name, default)) and all(overrides)

    return QuantizationConfig(
        "gptq",
        tuple(tiles),
        zeros_less_one=layout == "gptq",
        needs_order=everywhere("desc_act", False) and not settings.fields.get("static_groups"),
        symmetric=everywhere("sym", True),
    )


def _awq(settings: _Settings) -> QuantizationConfig:
    settings.require("bits", 4)
    settings.require("version" if "version" in settings.fields else "format", "gemm", default="gemm")
    settings.require("zero_point", True, False, default=True)
    if settings.fields.get("backend") == "llm-awq":  # which packs differently
        raise settings.refusal("backend", "autoawq")
    return QuantizationConfig("awq", (settings.group(),))


def _compressed_tensors(settings: _Settings) -> QuantizationConfig:
    settings.forbid("transform_config")
    fp8_kv = _has_fp8_kv(settings)
    settings.within("sparsity_config").require("format", "dense", default="dense")
    groups = settings.within("config_groups")
    if fp8_kv and not groups.fields:
        return QuantizationConfig("compressed-tensors", (), frozenset(), fp8_kv=True)
    settings.require("format", *_COMPRESSED_FORMATS)
    if not groups.fields:
        raise settings.refusal("config_groups", "at least one group")
    each = [groups.within(name) for name in groups.fields]
    weights = [group.within("weights").fields for group in each]
    return QuantizationConfig(
        "compressed-tensors",
        tuple(map(_compressed_tile, each)),
        bits=frozenset(fields["num_bits"] for fields in weights),
        fp8_activations=all(
            group.fields.get("input_activations")
            for group, fields in zip(each, weights, strict=True)
            if fields["num_bits"] == 8
        ),
        static_activations=any(not group.within("input_activations").fields.get("dynamic") for group in each),
        needs_zeros=all(fields.get("symmetric") is False for fields in weights),
        needs_order=all(fields.get("actorder") in ("group", "dynamic", True) for fields in weights),
        fp8_kv=fp8_kv,
    )


def _compressed_tile(group: _Settings) -> tuple[int, int]:
    group.forbid("output_activations")
    weights = group.within("weights")
    if weights.require("type", "int", "float", default="int") == "int":
        weights.require("num_bits", 4)
        group.forbid("input_activations")
        strategy = weights.require("strategy", "group", "channel")
    elif weights.require("num_bits", 8, 4) == 4:
        group.within("input_activations").require("type", "float", default="float")
        weights.require("symmetric", True, default=True)
        weights.require("actorder", None, False, "weight", "static")  # which leave the groups in order
        is_nvfp4 = weights.require("strategy", "tensor_group", "group") == "tensor_group"
        return 1, weights.require("group_size", NVFP4_GROUP if is_nvfp4 else MXFP4_GROUP)
    else:
        if (activations := group.within("input_activations")).fields:
            activations.require("type", "float", default="int")
            activations.require("num_bits", 8, default=8)
        strategy = weights.require("strategy", "block", "channel", "tensor")
    if strategy == "tensor":
        return WHOLE, WHOLE
    if strategy == "block":
        return weights.tile("block_structure")
    return weights.group() if strategy == "group" else (1, WHOLE)


_READERS = {
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "modelopt": _modelopt,
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
}
