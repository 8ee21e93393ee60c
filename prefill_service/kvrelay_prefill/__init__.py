"""The prefill role: computes a prompt and its first token, then holds the KV for collection."""

DEFAULT_PORT = 50061  # for gRPC
