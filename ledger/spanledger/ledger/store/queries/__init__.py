"""Reading settled rows. Each class of queries is an attribute of `Snapshot`, and returns `Record`s."""
