"""The APIs that clients use: OpenAI's over HTTP, gRPC, and the status page."""
