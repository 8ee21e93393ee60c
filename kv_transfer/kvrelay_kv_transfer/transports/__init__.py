"""Moves page bytes between two workers: over CUDA IPC, NCCL or TCP, beside a channel of control frames."""
