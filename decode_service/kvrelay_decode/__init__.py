"""The decode tier: collects a prompt's KV and generates the other tokens."""
