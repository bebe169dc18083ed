"""Reading providers' exports into lines. Each provider has a module, and `files.py` picks it by a file's content."""
