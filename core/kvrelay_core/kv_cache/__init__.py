"""The bookkeeping of the KV cache: which pages exist, who holds them, and what they are called."""
