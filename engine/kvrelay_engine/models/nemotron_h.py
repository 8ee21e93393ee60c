"""Nemotron-H (arXiv 2504.03624) and Nemotron 3. Each layer is one mixer, and most are Mamba-2.

The few attention layers have no position embedding. The MLPs and the experts use squared ReLU, with no gate.
"""

from dataclasses import replace
from types import MappingProxyType

from torch import nn

from kvrelay_engine.layers.base import BuildContext, ForwardContext, Layer
from kvrelay_engine.layers.linear import RowParallelLinear, all_reduced, unmerged_linear
from kvrelay_engine.layers.mamba import MambaConfig, MambaMixer
from kvrelay_engine.layers.moe import FusedMoE, MoEConfig, MoERouter, RoutedExperts, SharedExpert
from kvrelay_engine.layers.norm import Normed
from kvrelay_engine.models.causal_lm import Family, hidden_norm
from kvrelay_engine.models.config import ModelConfig, MtpNames
from kvrelay_engine.models.config_file import HfConfig
from kvrelay_engine.models.deepseek import read_deepseek_moe
from kvrelay_engine.models.llama import LlamaAttention, LlamaMLP, read_attention
from kvrelay_engine.weights import Projection
from kvrelay_kernels import layers
from kvrelay_kernels.layers import RELU2, Residual

MAMBA, ATTENTION, MLP, MOE = "M*-E"  # as a config's pattern spells them


class NemotronHLayer(Layer):
    def __init__(
        self, build: BuildContext, prefix: str, index: int, config: "NemotronHConfig", kind: str
    ) -> None:
        super().__init__(build, prefix)
        self.norm = hidden_norm(build, f"{prefix}.norm", config)
        self.mixer = _mixer(build, f"{prefix}.mixer", index, config, kind)

    def forward(self, residual: Residual, ctx: ForwardContext) -> None:
        self.mixer(self.norm(residual), ctx, add_to=residual)


def _mixer(build: BuildContext, prefix: str, index: int, config: "NemotronHConfig", kind: str) -> Layer:
    if kind == MAMBA:
        return MambaMixer(build, prefix, index, config.mamba)
    if kind == ATTENTION:
        return LlamaAttention(build, prefix, index, config, config.attention)
    if kind == MLP:
        sizes = config.hidden_size, config.intermediate_size
        return LlamaMLP(build, prefix, *sizes, bias=config.mlp_bias, activation=config.activation)
    assert config.moe is not None
    if config.latent_size is None:
        return FusedMoE(build, prefix, config.moe)
    return LatentMoE(build, prefix, config.moe, config.latent_size)


class LatentMoE(Layer):
    """add_to += shared_experts(x) + fc2(the weighted sum of the chosen experts(fc1(x)))

    The routed experts work in a narrower space, so there can be more of them. The router reads x itself.
    """

    def __init__(self, build: BuildContext, prefix: str, config: MoEConfig, latent_size: int) -> None:
        super().__init__(build, prefix)
        self.gate = MoERouter(build, prefix, config)
        self.fc1 = unmerged_linear(
            build, Projection(f"{prefix}.fc1_latent_proj", latent_size, config.hidden_size)
        )
        self.experts = RoutedExperts(build, prefix, replace(config, hidden_size=latent_size, shared_size=0))
        self.fc2 = RowParallelLinear(
            build,
            Projection(f"{prefix}.fc2_latent_proj", config.hidden_size, latent_size),
            reduce_results=False,
        )
        self.shared_experts = SharedExpert(build, prefix, config)
        self._activation, self._ranks = config.activation, build.mesh.tensor
        self._kernels = layers.select(build.mode)

    def forward(self, x: Normed, ctx: ForwardContext, add_to: Residual) -> None:
        shared, materialize = self.shared_experts, self._kernels.materialize
        choices = replace(self.gate(x, ctx), inputs=self.fc1(x))
        hidden = shared.gate_up_proj.activated(x, self._activation, only_for=shared.down_proj)
        latent = Residual(choices.inputs.new_zeros(choices.inputs.shape))
        if self.experts.exchanges_tokens:
            self.experts(choices, latent)
            self.fc2(materialize(latent), add_to)
        with all_reduced(add_to, self._ranks, self._kernels) as partial:
            shared.down_proj(hidden, partial)
            if not self.experts.exchanges_tokens:
                # fc2 is linear, so each rank applies it to its own part, and one all-reduce sums everything.
                self.experts.add_held(choices, latent)
                self.fc2(materialize(latent), partial)


class NemotronHMtpBlock(Layer):
    """The layers of multi-token prediction, which have a pattern of their own."""

    def __init__(self, build: BuildContext, prefix: str, index: int, config: "NemotronHConfig") -> None:
        super().__init__(build, prefix)
        if MAMBA in config.mtp_pattern or config.mtp_pattern.count(ATTENTION) > 1:
            field = _pattern_field(config.hf, "mtp_")
            raise config.hf.invalid(field, "at most one attention layer and no Mamba, for --speculate mtp")
        self.layers = nn.ModuleList(
            NemotronHLayer(build, f"mtp.layers.{place}", index, config, kind)
            for place, kind in enumerate(config.mtp_pattern)
        )

    def forward(self, residual: Residual, ctx: ForwardContext) -> None:
        for layer in self.layers:
            layer(residual, ctx)


def _decoder_layer(build: BuildContext, prefix: str, index: int, config: "NemotronHConfig") -> Layer:
    if index == config.num_layers:
        return NemotronHMtpBlock(build, prefix, index, config)
    return NemotronHLayer(build, prefix, index, config, config.pattern[index])


class NemotronHConfig(ModelConfig):
    activation_field, activations = "mlp_hidden_act", MappingProxyType({"relu2": RELU2})
    unused_modules = ("mtp",)
    overflows_float16 = True

    def __init__(self, hf: HfConfig) -> None:
        self.pattern = _read_pattern(hf)
        if ATTENTION not in self.pattern:
            raise hf.invalid(_pattern_field(hf, ""), "a pattern with at least one attention layer")
        self.mtp_pattern = (
            _read_pattern(hf, "mtp_") if hf.integer("num_nextn_predict_layers", least=0) else ""
        )
        has_experts = MOE in self.pattern + self.mtp_pattern
        hf = _in_common_terms(hf, len(self.pattern), has_experts)
        if hf.fields.get("sliding_window") is not None:
            raise hf.invalid("sliding_window", "null")
        self.attention = replace(read_attention(hf, bias=False), rotates=False)
        super().__init__(hf, rotary_dim=self.attention.head_dim)
        self.kv_widths = [int(kind == ATTENTION) for kind in self.pattern]
        self.mamba = _read_mamba(hf)
        self.intermediate_size, self.mlp_bias = hf.integer("intermediate_size"), hf.flag("mlp_bias")
        self.moe = _read_moe(hf) if has_experts else None
        self.latent_size = hf.optional_integer("moe_latent_size")
        if self.mtp_pattern:
            first, last = "mtp.layers.0", f"mtp.layers.{len(self.mtp_pattern) - 1}"
            self.mtp = MtpNames(
                first, f"{first}.enorm", f"{first}.hnorm", f"{first}.eh_proj", f"{last}.final_layernorm"
            )


_KINDS = {
    **dict.fromkeys(("mamba", "linear_attention"), MAMBA),
    **dict.fromkeys(("attention", "full_attention"), ATTENTION),
    "mlp": MLP,
    "moe": MOE,
}
_OLD_NAMES = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
    "mamba_dt_limit": "time_step_limit",
}


def _pattern_field(hf: HfConfig, prefix: str) -> str:
    """Published configs have a letter for each layer, and save_pretrained writes a list of names."""
    listed = f"{prefix}layers_block_type"
    return f"{prefix}hybrid_override_pattern" if hf.fields.get(listed) is None else listed


def _read_pattern(hf: HfConfig, prefix: str = "") -> str:
    field = _pattern_field(hf, prefix)
    given = hf.fields.get(field)
    if field.endswith("pattern"):
        if not isinstance(given, str) or not given or set(given) - set(_KINDS.values()):
            raise hf.invalid(field, "one of M, *, - and E for each layer")
        return given
    if not isinstance(given, list) or not given or any(str(name) not in _KINDS for name in given):
        raise hf.invalid(field, f"a list with one of {', '.join(_KINDS)} for each layer")
    return "".join(_KINDS[name] for name in given)


def _in_common_terms(hf: HfConfig, num_layers: int, has_experts: bool) -> HfConfig:
    if hf.fields.get("num_hidden_layers") not in (None, num_layers):
        raise hf.invalid("num_hidden_layers", f"the length of {_pattern_field(hf, '')} ({num_layers})")
    fields = {**hf.fields, "num_hidden_layers": num_layers, "rms_norm_eps": hf.number("layer_norm_epsilon")}
    if not has_experts:  # save_pretrained writes a count all the same
        fields.pop("n_routed_experts", None)
    return replace(hf, fields=fields | {new: fields[old] for old, new in _OLD_NAMES.items() if old in fields})


def _read_mamba(hf: HfConfig) -> MambaConfig:
    if hf.fields["mamba_hidden_act"] not in ("silu", "swish"):
        raise hf.invalid("mamba_hidden_act", "silu")
    # JSON has no infinity, so writers spell it in several ways.
    limits = [[0, most] for most in (float("inf"), "Infinity", {"__float__": "Infinity"}, None)]
    if hf.fields.get("time_step_limit") not in (None, *limits):
        raise hf.invalid("time_step_limit", "[0, Infinity]")
    num_groups = hf.integer("n_groups")
    group, spare = divmod(hf.integer("mamba_num_heads"), num_groups)
    if spare:
        raise hf.invalid("mamba_num_heads", f"a multiple of n_groups ({num_groups})")
    return MambaConfig(
        hidden_size=hf.integer("hidden_size"),
        num_groups=num_groups,
        group=group,
        head_dim=hf.integer("mamba_head_dim"),
        state_size=hf.integer("ssm_state_size"),
        width=hf.integer("conv_kernel", least=2),
        norm_eps=hf.number("layer_norm_epsilon"),
        conv_bias=hf.flag("use_conv_bias"),
        bias=hf.flag("use_bias"),
    )


def _read_moe(hf: HfConfig) -> MoEConfig:
    if hf.flag("mlp_bias"):
        raise hf.invalid("mlp_bias", "false in a model with experts")
    shared_size = hf.integer("moe_shared_expert_intermediate_size")
    return replace(read_deepseek_moe(hf), shared_size=shared_size, activation=RELU2)


_DEFAULTS = {
    "mlp_hidden_act": "relu2",
    "mamba_hidden_act": "silu",
    "layer_norm_epsilon": 1e-5,
    "max_position_embeddings": 4096,
    "head_dim": 128,
    "num_key_value_heads": 8,
    "intermediate_size": 21504,
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "conv_kernel": 4,
    "use_conv_bias": True,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
    "num_nextn_predict_layers": 0,
    "mtp_hybrid_override_pattern": "*E",
}

FAMILIES = {"nemotron_h": Family("NemotronHForCausalLM", _DEFAULTS, NemotronHConfig, _decoder_layer)}
