"""Stubs generated from protos/contracts by protos/generate.py."""
