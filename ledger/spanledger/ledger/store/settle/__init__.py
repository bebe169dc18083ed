"""Settling dirty traces: `scheduler` decides when, `settler` retries and sets aside, `transaction` does the work."""
