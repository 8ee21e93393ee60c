"""Pulls pages from other workers, and serves this worker's pages to them."""
