"""MCP's transports."""
