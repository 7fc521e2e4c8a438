"""Failures, in the shape that OpenAI clients expect."""

import msgspec


class ApiError(Exception):
    """Ends a request with this status and message."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    def to_json(self) -> bytes:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        error = {"message": str(self), "type": kind, "param": None, "code": self.status}
        return msgspec.json.encode({"error": error})


class EngineLost(ApiError):
    """An engine could not be reached, or broke off. Clients are not told its address."""

    def __init__(self, side: str, cause: str) -> None:
        super().__init__(502, f"The {side} engine failed: {cause}.")
        self.cause = cause
