"""Structured output: from a request's schemas and tools to a grammar, and the check of the finished reply.

`spec`, `compiler` and `reply_check` run in the router. Whatever interprets a client's schema or pattern
(`service`, `schema`, `builder` and `validation`) runs in helper processes, within a budget.
"""
