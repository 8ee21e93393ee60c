"""Latent attention on the GPU."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvrelay_kernels.card import current_card
from kvrelay_kernels.dependent_launch import dependent_launch_options
from kvrelay_kernels.fp8 import raw
from kvrelay_kernels.latent import absorbed, expanded, heads, store
from kvrelay_kernels.latent.interface import Contexts
from kvrelay_kernels.latent.shares import Shares, merge_parts, share_out
from kvrelay_kernels.latent.tiles import MOST_ROWS, LatentTile, absorbed_tile, padded
from kvrelay_kernels.launch import cdiv, launch


@dataclass(frozen=True, slots=True)
class AbsorbedPlan:
    contexts: Contexts
    latent_size: int
    tile: LatentTile
    shares: Shares


class TritonLatent:
    piece_tokens = 8192  # 512 MiB once expanded for 128 heads

    rotate_and_store = staticmethod(store.rotate_and_store)
    plan_expanded = staticmethod(expanded.plan_expanded)
    attend_expanded = staticmethod(expanded.attend_expanded)

    def __init__(self, batch_invariant: bool) -> None:
        self._batch_invariant = batch_invariant

    @property
    def max_absorbed_scores(self) -> int:
        return 1 << 27 if current_card().runs_gluon else 1 << 24  # each about half a millisecond

    def project_heads(
        self, inputs: Tensor, weights: Tensor, out: Tensor, scale: Tensor | None = None
    ) -> None:
        heads.project_heads(inputs, weights, out, scale, self._batch_invariant)

    def plan_absorbed(
        self,
        contexts: Contexts,
        num_heads: int,
        latent_size: int,
        pages: Tensor,
        *,
        with_chunks: bool = False,
    ) -> AbsorbedPlan:
        if with_chunks:  # as many runs as fill the largest tile
            runs = max(absorbed_tile(MOST_ROWS, latent_size, pages).rows // (contexts.run * num_heads), 1)
            contexts = replace(contexts, run=runs * contexts.run)
        group_rows = contexts.run * num_heads
        tile = absorbed_tile(group_rows, latent_size, pages, self._batch_invariant)
        # A group's tiles run side by side, so that all but one find its entries in L2.
        num_programs = max(current_card().num_sms * tile.programs_per_sm // cdiv(group_rows, tile.rows), 1)
        shares = share_out(contexts, num_programs, tile.keys, whole_groups=self._batch_invariant)
        return AbsorbedPlan(contexts, latent_size, tile, shares)

    def attend_absorbed(
        self, query: Tensor, pages: Tensor, plan: AbsorbedPlan, selected: Tensor | None, scale: float
    ) -> tuple[Tensor, Tensor]:
        contexts, latent_size, tile, shares = plan.contexts, plan.latent_size, plan.tile, plan.shares
        num_tokens, num_heads, entry_size = query.shape
        num_programs, group_rows = len(shares.stretches), contexts.run * num_heads
        with_spares = num_tokens + 2 * num_programs * contexts.run
        output = query.new_empty(with_spares, num_heads, latent_size)
        log_sums = query.new_empty(with_spares, num_heads, dtype=torch.float32)
        tables = contexts.page_tables if selected is None else selected
        options: dict[str, int]
        if tile.hopper:
            # Imported only under a Triton release whose Gluon is known.
            from kvrelay_kernels.latent.absorbed_hopper import attend_absorbed_on_hopper

            kernel, options = attend_absorbed_on_hopper, {"launch_pdl": True}
            if tile.programs_per_sm == 2:
                options["maxnreg"] = 128  # on average, over its eight warps
        else:
            sizes = {"TILE_LATENT": padded(latent_size), "TILE_ROPE": padded(entry_size - latent_size)}
            kernel, options = (
                absorbed.attend_absorbed,
                {**sizes, **dependent_launch_options()},
            )
        launch(
            kernel,
            (cdiv(group_rows, tile.rows), num_programs),
            *(query, raw(pages), tables, contexts.seqs, contexts.lengths, shares.groups, shares.stretches),
            *(output, log_sums, pages.stride(0), tables.stride(0), num_tokens, scale / math.log(2)),
            NUM_HEADS=num_heads,
            RUN=contexts.run,
            LATENT=latent_size,
            ROPE=entry_size - latent_size,
            PAGE_SIZE=pages.shape[1],
            SPARSE=selected is not None,
            ROWS=tile.rows,
            KEYS=tile.keys,
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
            **options,
        )
        if not self._batch_invariant:
            merge_parts(output, log_sums, shares, num_tokens, contexts.run)
        return output[:num_tokens], log_sums[:num_tokens]
