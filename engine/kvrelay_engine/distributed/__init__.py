"""Tensor, pipeline, data, expert and context parallelism."""
