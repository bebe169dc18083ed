"""spanledger's benchmarks. Run them with `uv run python -m benchmarks [NAME...]`."""
