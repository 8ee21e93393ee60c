"""A worker of several ranks: rank 0 decides, and every rank moves its own slice of each page."""
