"""Runs the scheduler's plans on a device."""
