"""Drives a Sampler as the runner does."""

import numpy as np
import torch

from kvrelay_core.request import SamplingParams
from kvrelay_core.scheduler.output import Admission
from kvrelay_engine.sampling import GrammarMasks, Sampler
from kvrelay_kernels.mode import KernelMode


def admission(row, prompt=(0,), emitted=(), choice=0, **params):
    return Admission(row, [*prompt, *emitted], len(prompt), 0, SamplingParams(10**6, **params), choice)


def sampler_for(admissions, vocab_size, device="cpu", mode=KernelMode.REFERENCE):
    sampler = Sampler(max(a.row for a in admissions) + 1, vocab_size, torch.device(device), mode)
    sampler.admit(admissions)
    return sampler


def masks_of(allowed_by_index, vocab_size):
    """From the allowed ids of some of a step's rows. The bits past the vocabulary are set."""
    bits = np.zeros((len(allowed_by_index), -(-vocab_size // 32) * 32), np.bool_)
    bits[:, vocab_size:] = True
    for row, allowed in zip(bits, allowed_by_index.values(), strict=True):
        row[allowed] = True
    return GrammarMasks(list(allowed_by_index), np.packbits(bits, axis=1, bitorder="little").view(np.int32))


def step(sampler, logits, rows, positions, masks=None):
    """Each row's token, or None, and the logprobs by row."""
    # A slice of a larger buffer, as in the runner.
    words = torch.tensor([0, *rows, *np.broadcast_to(positions, len(rows))], dtype=torch.int32)
    device_rows, device_positions = words.to(logits.device)[1:].view(2, len(rows))
    sampled = sampler.sample(logits, rows, device_rows, device_positions, masks)
    fed_back = sampled.token_ids.tolist()
    drawn, logprobs = sampled.collect()
    assert fed_back == [ids[0] if ids else 0 for ids in drawn]
    return [ids[0] if ids else None for ids in drawn], {row: entry for row, (entry,) in logprobs.items()}


def random_logits(num_rows, vocab_size, seed=0, spread=3.0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return (spread * torch.randn(num_rows, vocab_size, generator=generator)).to(dtype)
