"""Budgets in this process: their limits, what is spent and held against them, and stopping a request."""
