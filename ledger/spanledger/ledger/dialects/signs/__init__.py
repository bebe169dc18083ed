"""Evidence of usage that no reader takes. docs/ask/gaps.md has the rules."""
