"""A worker of several processes. Rank 0 schedules and talks to routers; the others run its steps."""
