"""The database itself: where it is, connections and transactions, its tables and their migrations."""
