"""Comparing the ledger with a provider's bill. Start at `reconciliation.py`, which runs the stages in order."""
