"""The `spanledger` command. Its commands and flags are public; its Python names are not."""
