"""The gRPC binding. `codec` and `agent_pb2` can be imported without loading grpc itself."""
