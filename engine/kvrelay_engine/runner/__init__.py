"""Runs the scheduler's steps on one device."""
