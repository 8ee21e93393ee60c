"""What a worker shows to the network: its gRPC service, probes and metrics."""
