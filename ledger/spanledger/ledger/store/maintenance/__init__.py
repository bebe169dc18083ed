"""Pruning, erasing, rebuilding, and changing the stored prices."""
