"""What every role's process needs."""
