"""The front door. It holds each request's token ids, so that a request outlives its workers."""
