"""Comparing a request with those before it, to find what it lost in the prompt cache. Start at review.py."""
