"""What a config says of its experts."""

from dataclasses import dataclass, replace

from kvrelay_engine.models.config_file import HfConfig
from kvrelay_kernels.experts import ExpertRouting


@dataclass(frozen=True, slots=True)
class ExpertOptions:
    routing: ExpertRouting
    inner_size: int  # of each routed expert
    shared_size: int = 0  # of the shared experts together
    shared_gate: bool = False  # a sigmoid weights the shared expert
    module: str = "mlp"
    shared_module: str = "shared_expert"


def read_routing(config: HfConfig, count_field: str) -> ExpertRouting:
    # save_pretrained renames the published field. An override of that one still wins.
    if count_field not in config.fields and "num_local_experts" in config.fields:
        count_field = "num_local_experts"
    num_experts, top_k = config.integer(count_field), config.integer("num_experts_per_tok")
    if top_k > num_experts:
        raise config.invalid("num_experts_per_tok", f"at most {count_field} ({num_experts})")
    return ExpertRouting(num_experts, top_k)


def read_qwen_experts(config: HfConfig, *, shared: bool = False) -> ExpertOptions:
    routing = replace(read_routing(config, "num_experts"), normalise=config.flag("norm_topk_prob"))
    shared_size = config.integer("shared_expert_intermediate_size", least=0) if shared else 0
    return ExpertOptions(routing, config.integer("moe_intermediate_size"), shared_size, shared_gate=shared)


def qwen_layer_has_experts(config: HfConfig, layer: int) -> bool:
    dense_layers = config.fields.get("mlp_only_layers") or []
    if not isinstance(dense_layers, list):
        raise config.invalid("mlp_only_layers", "a list of layer numbers")
    step = config.optional_integer("decoder_sparse_step") or 1
    return layer not in dense_layers and (layer + 1) % step == 0


def read_deepseek_experts(config: HfConfig) -> ExpertOptions:
    for field, supported in (("scoring_func", "sigmoid"), ("topk_method", "noaux_tc")):
        if config.fields.get(field, supported) != supported:
            raise config.invalid(field, supported)
    routing = replace(
        read_routing(config, "n_routed_experts"),
        sigmoid=True,
        normalise=config.flag("norm_topk_prob"),
        scale=config.number("routed_scaling_factor"),
        num_groups=config.optional_integer("n_group") or 1,
        top_groups=config.optional_integer("topk_group") or 1,
    )
    group_size, spare = divmod(routing.num_experts, routing.num_groups)
    if spare or group_size < 2:
        raise config.invalid("n_group", f"a divisor of {routing.num_experts} that leaves groups of 2 or more")
    if routing.top_groups > routing.num_groups or routing.top_groups * group_size < routing.top_k:
        raise config.invalid("topk_group", "at most n_group, and enough for num_experts_per_tok experts")
    inner_size = config.integer("moe_intermediate_size")
    shared_size = inner_size * config.integer("n_shared_experts", least=0)
    return ExpertOptions(routing, inner_size, shared_size, shared_module="shared_experts")
