"""All SQL that writes. It runs on SQLite and on PostgreSQL."""
