"""Failures, in the shape that OpenAI's and Anthropic's clients expect."""

import errno

import msgspec

_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL)


class ApiError(Exception):
    """Ends a request with this status and message."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    def to_json(self, for_anthropic: bool = False) -> bytes:
        ours = "api_error" if for_anthropic else "server_error"
        kind = "invalid_request_error" if self.status < 500 else ours
        error = {"message": str(self), "type": kind, "param": None, "code": self.status}
        return msgspec.json.encode({"type": "error", "error": error} if for_anthropic else {"error": error})

    def to_event(self, for_anthropic: bool) -> bytes:
        name = b"event: error\n" if for_anthropic else b""
        return b"%sdata: %s\n\n" % (name, self.to_json(for_anthropic))


class EngineLost(ApiError):
    """An engine could not be reached, broke off or hangs. Clients are not told its address."""

    def __init__(self, side: str, cause: str, *, was_reached: bool) -> None:
        super().__init__(502, f"The {side} engine failed: {cause}.")
        self.cause = cause
        self.was_reached = was_reached


def is_shortage(error: BaseException | None) -> bool:
    """Whether the router itself has run out of descriptors, memory or ports. That is no engine's fault."""
    return isinstance(error, OSError) and error.errno in _SHORTAGES
