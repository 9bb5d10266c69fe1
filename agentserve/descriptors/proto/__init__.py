"""An agent's typed gRPC service, as protobuf describes it."""
