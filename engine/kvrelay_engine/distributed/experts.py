"""Takes tokens to the ranks that hold their experts, and brings the results back.

Shapes are fixed, so that the exchange can be captured in a CUDA graph. A rank must then have room for all
the tokens of every other rank, and the outward all-to-all, whose parts would all be alike, is an all-gather.
A token costs a rank no work unless it chose one of that rank's experts.
"""

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay_engine.distributed.mesh import Mesh
from kvrelay_kernels.experts import Choices
from kvrelay_kernels.experts.interface import NO_EXPERT


def dispatch(choices: Choices, mesh: Mesh) -> Choices:
    """Gather every replica's tokens. A replica's tensor ranks hold the same ones, so each sends a slice."""
    each = -(-len(choices.inputs) // mesh.tensor.size)

    def own_slice(tensor: Tensor, filler: int) -> Tensor:
        own = tensor[mesh.tensor.rank * each :][:each]
        return own if len(own) == each else functional.pad(own, (0, 0, 0, each - len(own)), value=filler)

    fields = (
        own_slice(choices.inputs, 0),
        own_slice(choices.experts, NO_EXPERT),
        own_slice(choices.weights, 0),
    )
    as_bytes = [field.view(torch.uint8) for field in fields]
    gathered = mesh.expert.all_gather(torch.cat(as_bytes, 1)).flatten(0, 1)
    received = gathered.split([field.shape[1] for field in as_bytes], 1)
    copies = (part.clone(memory_format=torch.contiguous_format) for part in received)
    return Choices(*(copy.view(field.dtype) for copy, field in zip(copies, fields, strict=True)))


def combine(outputs: Tensor, num_tokens: int, mesh: Mesh) -> Tensor:
    """Sum all ranks' expert outputs for this replica's tokens."""
    first, *rest = mesh.expert.all_to_all(outputs.unflatten(0, (mesh.expert.size, -1)))
    total = sum(rest, first.float()).to(outputs.dtype)  # torch.sum would choose its order by the shape
    return mesh.tensor.all_gather(total).flatten(0, 1)[:num_tokens]
