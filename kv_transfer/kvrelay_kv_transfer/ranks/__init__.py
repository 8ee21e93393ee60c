"""The connector of a worker of several ranks: rank 0 decides, and each rank moves its shard of a page."""
