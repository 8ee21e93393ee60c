"""The model families: from a checkpoint's folder to a forward pass over paged KV."""

from kvrelay_engine.models.architecture import Architecture
from kvrelay_engine.models.caches import CacheSpec
from kvrelay_engine.models.families import read_architecture
from kvrelay_engine.models.interface import Model
from kvrelay_engine.models.loading import load_model

__all__ = ["Architecture", "CacheSpec", "Model", "load_model", "read_architecture"]
