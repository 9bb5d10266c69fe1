"""Skills as MCP tools. The names here can be imported without the `mcp` extra."""

from agentserve.bridges.mcp.answers import ModelReply, Root, Roots

__all__ = ["ModelReply", "Root", "Roots"]
