"""OTLP in: over HTTP, over gRPC and from files. Used through the command line; nothing here is public."""
