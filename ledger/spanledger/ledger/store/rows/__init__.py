"""Turning settled tasks into table rows, and writing those."""
