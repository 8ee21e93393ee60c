"""A second process that takes over a worker's memory, and the owner that keeps it alive between them."""
