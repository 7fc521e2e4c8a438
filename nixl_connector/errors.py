"""Errors, by whose fault they are."""


class SetupError(Exception):
    """The operator's: start-up stops, with a message that says what to change."""


class BadInput(ValueError):
    """A client's or a peer's: only the request or message concerned is affected."""


class CommandError(Exception):
    """A command's user's: it ends with one message that names the cause and the remedy, and no traceback."""
