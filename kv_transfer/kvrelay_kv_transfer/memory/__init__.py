"""Host and device memory, and the blocking calls that copy pages between them."""
