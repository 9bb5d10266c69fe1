"""Each agent's own gRPC service, with a message type for each skill."""
