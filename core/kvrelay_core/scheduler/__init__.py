"""Decides what each step computes. It works on ids and counts, with no torch, I/O or clock."""
