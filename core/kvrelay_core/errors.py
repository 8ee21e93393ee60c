"""Errors that are meant for a person: the message names the cause and the remedy."""


class StartupError(Exception):
    """A process cannot run as configured. The command prints the message without a traceback."""
