"""The error for a process that cannot start. Its message names the cause and the remedy."""


class StartupError(Exception):
    """A process cannot run as configured. The command prints the message without a traceback."""
