"""Builds a model on a device from its checkpoint."""

from dataclasses import replace

import torch

from kvrelay_core.config import ModelSource
from kvrelay_core.errors import StartupError
from kvrelay_engine.distributed.mesh import Mesh
from kvrelay_engine.models.architecture import ModelConfig
from kvrelay_engine.models.decoder import Decoder
from kvrelay_engine.models.interface import Model
from kvrelay_engine.models.parts import Parts
from kvrelay_engine.weights import WeightLoader
from kvrelay_kernels.mode import KernelMode


def load_model(
    source: ModelSource,
    architecture: ModelConfig,
    *,
    dtype: torch.dtype,
    device: torch.device,
    mode: KernelMode,
    max_model_len: int,
    kv_dtype: torch.dtype | None = None,
    mesh: Mesh | None = None,
    with_mtp: bool = False,
) -> Model:
    """Positions must stay below `max_model_len`."""
    weights = WeightLoader(source.folder, dtype, device)
    # Multimodal checkpoints nest the language model, and so do some text models that were made from them.
    nested = f"{architecture.trunk}.language_model"
    if f"{nested}.norm.weight" in weights:
        architecture = replace(architecture, trunk=nested)
    try:
        rope_table = architecture.rope.table(max_model_len, device)
        parts = Parts(weights, mode, mesh or Mesh(), rope_table, kv_dtype or dtype, architecture.quantisation)
        return Decoder(parts, architecture, with_mtp=with_mtp)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"The weights of {source.name} do not fit in the free memory of {device} as {dtype}. "
            "Stop other processes on that device, or use a narrower --dtype or a smaller model."
        ) from error
