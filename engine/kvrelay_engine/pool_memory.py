"""Decides how many pages the KV pool gets."""

import logging
import math
import os
from collections.abc import Sequence

import torch

from kvrelay_core.config import EngineConfig
from kvrelay_core.errors import StartupError
from kvrelay_core.keys import pages_for
from kvrelay_core.layout import CacheGroup, CacheLayout
from kvrelay_engine.hardware import Hardware
from kvrelay_engine.limits import Limits
from kvrelay_engine.models import CacheSpec

logger = logging.getLogger(__name__)

# GPU memory that torch does not count: the CUDA context, loaded kernels, graphs and the connector's staging.
_UNCOUNTED_BYTES = 1280 << 20
_CONTEXT_BYTES = 512 << 20  # the part of that which is in use already when the pool is sized
_CPU_POOL_BYTES = 2 << 30
_MAX_DEFAULT_PAGES = 1 << 16  # bounds the bookkeeping when a model's pages are tiny


def plan_layout(
    specs: Sequence[CacheSpec],
    config: EngineConfig,
    limits: Limits,
    hardware: Hardware,
    host_bytes: int | None = None,
) -> CacheLayout:
    """On a GPU, the largest step has run already, and torch has recorded its peak memory."""
    groups = tuple(describe(spec, limits.page_size) for spec in specs)
    page_bytes = sum(group.page_bytes for group in groups)
    if hardware.is_gpu:
        size_bytes = _gpu_pool_bytes(config, limits)
    else:
        size_bytes = config.kv_cache_bytes or _cpu_pool_bytes(limits, page_bytes, host_bytes)
    num_pages = size_bytes // page_bytes
    if num_pages < 1:
        raise StartupError(
            f"The KV cache gets {max(size_bytes, 0)} bytes, but one page takes {page_bytes}. Raise "
            "--kv-cache-size or --gpu-memory-utilization, or use a smaller model."
        )
    if config.kv_cache_bytes is None:
        num_pages = min(num_pages, _MAX_DEFAULT_PAGES)
    return CacheLayout(groups, limits.page_size, num_pages + 1)  # and the dummy page


def describe(spec: CacheSpec, page_size: int) -> CacheGroup:
    entry = spec.entry
    return CacheGroup(
        name=entry.name,
        layers=spec.layers,
        heads=entry.heads,
        dtype=str(entry.dtype).removeprefix("torch."),
        page_bytes=math.prod(spec.page_shape(page_size)) * entry.dtype.itemsize,
        recurrent=entry.recurrent,
        planes=entry.planes,
        first_token=entry.first_token,
        token_stride=entry.token_stride,
    )


def _cpu_pool_bytes(limits: Limits, page_bytes: int, host_bytes: int | None) -> int:
    one_context = pages_for(limits.max_model_len, limits.page_size) * page_bytes
    host_bytes = host_bytes or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(max(_CPU_POOL_BYTES, one_context), host_bytes // 4)


def _gpu_pool_bytes(config: EngineConfig, limits: Limits) -> int:
    # Torch's own figures, since other workers may be allocating on this card at the same time.
    peak = torch.cuda.max_memory_reserved()
    torch.cuda.empty_cache()
    resident = torch.cuda.memory_reserved()
    # Twice a step's memory: graphs keep a set of their own, and the allocator's blocks fragment.
    for_steps = 2 * (peak - resident)
    free, total = torch.cuda.mem_get_info()
    possible = free - for_steps - (_UNCOUNTED_BYTES - _CONTEXT_BYTES)
    if config.kv_cache_bytes is not None:
        if config.kv_cache_bytes > possible:
            raise StartupError(
                f"--kv-cache-size is {config.kv_cache_bytes / 2**30:.1f} GiB, but the weights and a step of "
                f"{limits.max_step_tokens} tokens leave {max(possible, 0) / 2**30:.1f} GiB of the GPU free. "
                "Lower it or --max-num-batched-tokens."
            )
        return config.kv_cache_bytes
    allowed = int(total * config.gpu_memory_utilization) - resident - for_steps - _UNCOUNTED_BYTES
    if possible < allowed:
        logger.warning(
            "Other processes use this GPU, so the KV cache gets %.1f GiB instead of %.1f.",
            max(possible, 0) / 2**30,
            allowed / 2**30,
        )
    return min(allowed, possible)
