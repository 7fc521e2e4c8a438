"""The package's exceptions, by who can correct the cause."""


class SetupError(Exception):
    """The engine is configured wrongly. Start-up stops, with a message that says what to change."""


class BadInput(ValueError):
    """A client or a peer sent something invalid. Only that request or message is affected."""


class CommandError(Exception):
    """A command cannot go on. It ends with the cause and the remedy, and without a traceback."""
