"""The model families: from a checkpoint's folder to a forward pass over paged KV."""

from kvrelay_engine.layers.kv_cache import KVCacheGroupSpec
from kvrelay_engine.models.architecture import ModelConfig
from kvrelay_engine.models.families import read_model_config
from kvrelay_engine.models.interface import Model
from kvrelay_engine.models.loading import load_model

__all__ = ["KVCacheGroupSpec", "Model", "ModelConfig", "load_model", "read_model_config"]
