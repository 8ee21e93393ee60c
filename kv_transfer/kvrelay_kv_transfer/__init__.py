"""The connector: moves KV pages between the pool, host memory, disk and peers."""
