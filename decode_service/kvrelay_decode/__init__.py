"""The decode role: collects a prompt's KV and generates the other tokens."""

DEFAULT_PORT = 50062  # for gRPC
