"""Structured output: the tokens that each sequence's grammar allows next.

`manager` runs in the worker. `matchers` runs in helper processes, where llguidance cannot harm the worker.
"""
