"""The failure that a command reports in one message, without a traceback."""


class CommandError(Exception):
    """Something the user can put right. The message names the cause and the remedy."""
