"""Receiving spans over HTTP, over gRPC and from files. The commands use this package, and none of it is public."""
