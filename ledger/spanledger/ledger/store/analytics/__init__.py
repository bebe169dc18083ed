"""A copy of the spend in ClickHouse, which answers questions over all runs. See docs/operate/database.md."""
