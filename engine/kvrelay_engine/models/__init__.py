"""The model families, one to a file, and the loader that builds them from a checkpoint's folder."""

from kvrelay_engine.models.causal_lm import CausalLM
from kvrelay_engine.models.config import ModelConfig
from kvrelay_engine.models.loader import load_model, load_weights, read_model_config

__all__ = ["CausalLM", "ModelConfig", "load_model", "load_weights", "read_model_config"]
