"""The Matrix binding: frames as events in a room. Only `homeserver` imports matrix-nio."""
