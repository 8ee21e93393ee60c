"""Reads safetensors checkpoints onto a device."""

from kvrelay_engine.weights.loader import WeightLoader
from kvrelay_engine.weights.shards import Projection, WeightShard, features

__all__ = ["Projection", "WeightLoader", "WeightShard", "features"]
