"""A skill's questions, put to an MCP client. `answers` can be imported without the `mcp` extra."""
