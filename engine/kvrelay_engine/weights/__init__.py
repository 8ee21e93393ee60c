"""Reads safetensors checkpoints onto a device."""

from kvrelay_engine.weights.loader import WeightLoader
from kvrelay_engine.weights.pieces import Piece, Projection, features

__all__ = ["Piece", "Projection", "WeightLoader", "features"]
