"""Generated from proto/ by `make proto`. Only the `*_grpc` modules import gRPC."""
