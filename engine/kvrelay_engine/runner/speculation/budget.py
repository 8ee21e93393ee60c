"""Fits `--speculate auto` to a model and a device, or turns it off."""

from dataclasses import replace

from kvrelay_core.draft_budget import DraftBudget
from kvrelay_core.suffix.search import MAX_VOCAB_SIZE
from kvrelay_engine.distributed.rank_info import RankInfo
from kvrelay_engine.hardware import EngineHardware
from kvrelay_engine.layers.moe import ExpertsBase
from kvrelay_engine.limits import EngineLimits
from kvrelay_engine.models import CausalLM
from kvrelay_engine.pool_memory import describe
from kvrelay_kernels.mode import KernelMode

# A CPU is bound by arithmetic from a few tokens on.
_CPU_BUDGET = DraftBudget(max_rows=8, token_cost=1 / 10)
# Undoing a row's drafts takes over a fifth as much memory as its recurrent state, and that is the KV pool's.
_ROWS_PER_STATE_ROW = 8
# A fast card reads this many bytes of weights in a hundred times as long as the host searches a token.
_BYTES_PER_SEARCH_TOKEN = 1 << 18
_LEAST_SEARCH_TOKENS = 1 << 12
# Attending to this many times hidden_size tokens takes as much arithmetic as a token's matrix products.
_GROUPED_CONTEXT, _LATENT_CONTEXT = 6, 1
# In a plain step about 8 rows read a shared prefix together. A row with drafts fills that tile alone.
_CASCADE_SAVING = 7 / 8


def fit_budget(
    model: CausalLM, limits: EngineLimits, hardware: EngineHardware, rank_info: RankInfo
) -> EngineLimits:
    """Every rank gets the same rows. Only the first one's costs are used."""
    speculation = limits.speculation
    if speculation is None or speculation.budget is None:
        return limits
    budget = speculation.budget if hardware.is_gpu else _CPU_BUDGET
    num_rows, num_state_rows = min(budget.max_rows, limits.max_num_seqs), None
    if any(rank_info.gather("recurrent", model.undoes_drafts, bool)) and hardware.is_gpu:
        num_rows = num_state_rows = min(num_rows, -(-limits.max_num_seqs // _ROWS_PER_STATE_ROW))
    num_rows = min(num_rows, (limits.max_step_tokens - 1) // (1 + speculation.num_drafts))
    if not num_rows or model.config.vocab_size > MAX_VOCAB_SIZE:
        return replace(limits, speculation=None)
    # A power of two, so that no verifying step is padded past the largest that has a graph.
    budget = replace(budget, max_rows=1 << num_rows.bit_length() - 1, num_state_rows=num_state_rows)
    return replace(
        limits, speculation=replace(speculation, budget=_with_costs(budget, model, limits, hardware))
    )


def _with_costs(
    budget: DraftBudget, model: CausalLM, limits: EngineLimits, hardware: EngineHardware
) -> DraftBudget:
    mixtures = [layer for layer in model.modules() if isinstance(layer, ExpertsBase)]
    routing = mixtures[0].routing if mixtures else None
    chance = routing.top_k / routing.num_experts if routing else 1.0
    expert_bytes = sum(weight.nbytes for layer in mixtures for weight in layer.parameters())
    used_bytes = sum(weight.nbytes for weight in model.parameters()) - (1 - chance) * expert_bytes
    paged = [spec for spec in model.cache_specs if not spec.entry.recurrent]
    kv_bytes = sum(describe(spec, limits.page_size).page_bytes for spec in paged) / limits.page_size
    is_latent = any(spec.entry.planes == 1 for spec in paged)
    context = model.config.hidden_size * (_LATENT_CONTEXT if is_latent else _GROUPED_CONTEXT)
    return replace(
        budget,
        search_tokens=max(int(used_bytes / _BYTES_PER_SEARCH_TOKEN), _LEAST_SEARCH_TOKENS)
        if hardware.is_gpu
        else budget.search_tokens,
        context_cost=kv_bytes / used_bytes,
        cascade_saving=_CASCADE_SAVING if hardware.mode is KernelMode.FAST and not is_latent else 0.0,
        pair_cost=budget.token_cost / context,
        expert_cost=chance * expert_bytes / used_bytes,
        expert_chance=chance,
    )
