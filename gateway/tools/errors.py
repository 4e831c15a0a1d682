"""How a tool server's failure is reported."""


class ToolError(Exception):
    """The message is for the client and the model."""
