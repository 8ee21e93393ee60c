"""Divides a step into work lists, on the device. Their sizes depend only on the batch's bounds."""

import torch
from torch import Tensor

from kvrelay_kernels.attention.interface import AttentionShape
from kvrelay_kernels.attention.items import ITEM_FIELDS, WorkList
from kvrelay_kernels.attention.packs import Packs, find_packs
from kvrelay_kernels.attention.queue import plan_queue
from kvrelay_kernels.attention.shares import plan_shares
from kvrelay_kernels.attention.tiles import (
    Tiles,
    decode_tiles,
    fits_decode_tile,
    invariant_tiles,
    padded_dims,
    prefill_tiles,
)
from kvrelay_kernels.batch import ForwardBatch
from kvrelay_kernels.card import current_card
from kvrelay_kernels.launch import launch

NO_WINDOW = 1 << 30


def divide(batch: ForwardBatch, shape: AttentionShape, window: int, batch_invariant: bool) -> list[WorkList]:
    """One list for each launch, in order."""
    card = current_card()
    if batch_invariant or not fits_decode_tile(shape, batch.decode_tokens):
        # One compiled kernel does every token, so decode and prefill cannot round differently.
        tiles = invariant_tiles(shape, card) if batch_invariant else prefill_tiles(shape, card, window)
        no_packs = find_packs(batch, shape, tile_rows=0)
        return [_queue(batch, shape, tiles, card.num_sms, window, no_packs, decode=None)]
    tiles = decode_tiles(shape, card, batch)
    packs = find_packs(batch, shape, tiles.pack_rows if window == NO_WINDOW else 0)
    lists = []
    if batch.max_chunks:
        lists.append(
            _queue(
                batch, shape, prefill_tiles(shape, card, window), card.num_sms, window, packs, decode=tiles
            )
        )
    if batch.max_decodes:
        beside = lists[0] if lists and lists[0].tiles.hopper else None
        lists.append(_shares(batch, shape, tiles, card.num_sms, window, packs, beside))
    return lists


def _num_shares(shape: AttentionShape, tiles: Tiles, num_sms: int) -> int:
    return max(num_sms * tiles.programs_per_sm // shape.num_kv_heads, 1)


def _shares(
    batch: ForwardBatch,
    shape: AttentionShape,
    tiles: Tiles,
    num_sms: int,
    window: int,
    packs: Packs,
    beside: WorkList | None,
) -> WorkList:
    num_shares = _num_shares(shape, tiles, num_sms)
    max_items = max_pieces = batch.max_decodes + num_shares
    if with_packs := packs.max_size > 1:
        max_items += batch.max_decodes // 2
        max_pieces += batch.max_decodes + (packs.max_size - 1) * num_shares
    items = batch.counts.new_empty(max_items, ITEM_FIELDS.value)
    bounds = batch.counts.new_empty(num_shares, 3)
    # Tall or wide tiles are merged in several passes, so they are cut into fewer pieces.
    num_sums = batch.decode_tokens * shape.group_size * padded_dims(shape)
    num_passes = -(-num_sums // (4 * tiles.merge_lanes)) if num_sums > 1024 else 1
    launch(
        plan_shares,
        (num_shares,),
        *(batch.counts, batch.seq_lens, beside.bounds if beside else bounds, packs.table, items, bounds),
        *(int(beside is not None), int(with_packs), window, num_sms, tiles.merge_pieces / num_passes),
        KEYS=tiles.keys,
        TOKENS=batch.decode_tokens,
        FIRST=shape.first_token,
        STRIDE=shape.token_stride,
    )
    return WorkList(
        tiles,
        items,
        bounds,
        *_scratch(shape, tiles, max_pieces * batch.decode_tokens, items.device),
        num_programs=num_shares * shape.num_kv_heads,
        queued=False,
        beside_queue=beside is not None,
        packs=packs.table if with_packs else None,
    )


def _queue(
    batch: ForwardBatch,
    shape: AttentionShape,
    tiles: Tiles,
    num_sms: int,
    window: int,
    packs: Packs,
    *,
    decode: Tiles | None,
) -> WorkList:
    """`decode` is for the launch that takes the decoding sequences, unless this one does."""
    with_decodes = decode is None
    max_shares = _num_shares(shape, decode, num_sms) if decode else 0
    num_programs = num_sms * tiles.programs_per_sm
    tile_tokens = tiles.rows // shape.group_size
    max_seqs = max(batch.max_chunks + (batch.max_decodes if with_decodes else 0), 1)
    # Room for a few full pieces for each program. Segments are short, so there are more of them.
    scratch_tokens = (8 if tiles.segment else 4) * num_programs * tile_tokens // shape.num_kv_heads + 1
    # Every piece takes at least one scratch token.
    max_items = len(batch.positions) // tile_tokens + max_seqs + scratch_tokens
    items = batch.counts.new_empty(max_items, ITEM_FIELDS.value)
    bounds = batch.counts.new_empty(3)
    launch(
        plan_queue,
        (max_seqs,),
        *(batch.counts, batch.query_starts, batch.seq_lens, packs.table, items, bounds),
        *(int(packs.max_size > 1), window, num_programs, max_shares, scratch_tokens),
        NUM_KV_HEADS=shape.num_kv_heads * tiles.parts,
        TOKENS=tile_tokens,
        KEYS=tiles.keys,
        SEGMENT=tiles.segment,
        FIRST=shape.first_token,
        STRIDE=shape.token_stride,
        WITH_DECODES=with_decodes,
        BESIDE_DECODE=tiles.hopper,
    )
    scratch = _scratch(shape, tiles, scratch_tokens, items.device)
    return WorkList(
        tiles, items, bounds, *scratch, num_programs=num_programs, queued=True, beside_queue=False
    )


def _scratch(
    shape: AttentionShape, tiles: Tiles, num_tokens: int, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    rows = (num_tokens, shape.num_heads)
    return (
        torch.empty(
            *rows, shape.head_dim, dtype=shape.dtype if tiles.hopper else torch.float32, device=device
        ),
        torch.empty(*rows, 2, dtype=torch.float32, device=device),
        # This is an ordinary launch, after the planner's. So even a kernel that starts early sees the list.
        torch.zeros(1 + num_tokens * shape.num_kv_heads * tiles.parts, dtype=torch.int32, device=device),
    )
