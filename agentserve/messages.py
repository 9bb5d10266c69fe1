"""The messages of a conversation, and their parts."""

from agentserve.core.messages import FilePart, Message, Part, Reasoning, Text, ToolCall, ToolResult

__all__ = ["FilePart", "Message", "Part", "Reasoning", "Text", "ToolCall", "ToolResult"]
