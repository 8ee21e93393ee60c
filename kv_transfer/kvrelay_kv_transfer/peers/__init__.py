"""Pulls pages from peers and serves theirs, over CUDA IPC, NCCL or TCP."""
