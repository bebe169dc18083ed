"""Read-only queries over settled rows. Each returns a model that the API serves as it is."""
