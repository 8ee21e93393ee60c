"""The kvrelay client."""
