"""Shared by routers and workers: gRPC set-up, credentials, logs, traces and signal handling."""
