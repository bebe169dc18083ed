"""The HTTP API and the page. Its routes are public; its Python names are not."""
