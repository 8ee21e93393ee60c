"""The errors of a process that cannot start. A message names the cause and the remedy."""


class StartupError(Exception):
    """A process cannot run as configured. The command prints the message without a traceback."""


class DamagedMemoryError(StartupError):
    """The memory that an earlier process left is of no use. Its owner must let go of it."""
