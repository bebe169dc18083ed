"""The accounting rules of docs/reference/counting.md, as pure functions of facts. `settle` is the entry point."""
