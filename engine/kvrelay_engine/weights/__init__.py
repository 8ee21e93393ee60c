"""Reads safetensors checkpoints onto a device."""

from kvrelay_engine.weights.loader import WeightLoader

__all__ = ["WeightLoader"]
