"""The worker process, which prefill and decode share."""
