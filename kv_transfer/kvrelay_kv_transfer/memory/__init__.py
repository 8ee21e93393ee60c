"""Where pages and their copies lie, and the blocking calls that move bytes between them."""
