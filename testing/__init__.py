"""Helpers that the tests and the benchmarks share."""

from pathlib import Path

REPOSITORY = Path(__file__).parents[1]
