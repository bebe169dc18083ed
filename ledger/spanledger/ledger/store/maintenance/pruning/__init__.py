"""Removing for good: what goes from the rows goes from the facts too, so that nothing can rebuild it."""
