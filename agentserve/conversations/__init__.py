"""Conversations: what is kept of them, and how their turns run one at a time."""
