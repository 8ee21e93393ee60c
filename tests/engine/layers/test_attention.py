from types import SimpleNamespace

import torch
from torch.nn import functional

from kvrelay_engine.allocator import Allocator
from kvrelay_engine.layers.attention import Attention
from kvrelay_engine.layers.base import BuildContext, ForwardContext
from kvrelay_kernels.layers import Rotary
from kvrelay_kernels.mode import KernelMode
from testing.model_steps import Steps


def test_attention_needs_no_model_or_checkpoint():
    build = BuildContext(
        Allocator(torch.device("cpu")), KernelMode.REFERENCE, torch.float32, torch.float32, 64
    )
    attention = Attention(build, "attn", 0, num_heads=4, num_kv_heads=2, head_dim=8)
    qkv = torch.randn(41, 8, 8, generator=torch.Generator().manual_seed(0))
    model = SimpleNamespace(cache_specs=build.caches.specs, reset=lambda *_: None)
    steps, outputs = Steps(model, [[0] * len(qkv)]), []
    for chunk in qkv.clone().split(20):
        batch, _ = steps.next_batch([len(chunk)])
        outputs.append(attention(chunk.flatten(1), Rotary(), ForwardContext(batch, steps.cache)))

    query, key, value = qkv.transpose(0, 1).split([4, 2, 2])
    expected = functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(torch.cat(outputs), expected.transpose(0, 1))
