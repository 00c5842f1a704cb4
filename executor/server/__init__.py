"""The gRPC server, with a file for each service."""
