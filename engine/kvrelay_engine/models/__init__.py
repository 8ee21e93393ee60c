"""The model families, one to a file, and the way from a checkpoint's folder to a model."""

from kvrelay_engine.models.causal_lm import CausalLM
from kvrelay_engine.models.config import ModelConfig
from kvrelay_engine.models.loader import load_model, load_weights, read_model_config

__all__ = ["CausalLM", "ModelConfig", "load_model", "load_weights", "read_model_config"]
