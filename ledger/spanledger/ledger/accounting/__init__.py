"""The accounting rules of docs/counting.md, as pure functions of facts. `settle` is the entry point."""
