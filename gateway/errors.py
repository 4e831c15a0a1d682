"""The errors that a gateway reports."""


class ApiError(Exception):
    """For the client. Each dialect gives it its own shape."""

    def __init__(
        self,
        message: str,
        *,
        status: int = 400,
        param: str | None = None,
        code: str | None = None,
        retry_after: int = 1,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        self.param = param
        self.code = code
        self.retry_after = retry_after  # seconds, for a 429 or a 503


class ToolError(Exception):
    """A tool server's failure. The message is for the client and the model."""
