"""Loads a model onto a device, and runs the scheduler's steps on it."""
