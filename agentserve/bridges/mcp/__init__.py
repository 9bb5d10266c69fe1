"""Skills as MCP tools. `answers` can be imported without the `mcp` extra."""
