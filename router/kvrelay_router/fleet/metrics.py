"""The fleet's Prometheus metrics."""

from prometheus_client import Counter, Gauge, Histogram

WORKERS = Gauge("kvrelay_router_workers", "Workers that take new requests.", ["role"])
QUEUED_REQUESTS = Gauge("kvrelay_router_queued_requests", "Requests not yet given to a worker.")
WORKERS_LOST = Counter("kvrelay_router_workers_lost", "Workers lost other than by a drain.", ["cause"])
CONTINUATIONS = Counter(
    "kvrelay_router_continuations", "Sequences that had to continue on another attempt.", ["cause"]
)
GIVEN_UP = Counter("kvrelay_router_requests_given_up", "Requests that recovery could not save.", ["cause"])
RECOVERY_SECONDS = Histogram(
    "kvrelay_router_recovery_seconds",
    "From finding a sequence's worker dead to the sequence's next token.",
    buckets=(0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300),
)
