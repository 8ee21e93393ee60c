"""The router: it serves the APIs, and holds each request's tokens so that it outlives its workers."""
