"""Tools that run on the operator's MCP servers, and the loop between them and the model."""
