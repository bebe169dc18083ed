"""Mending the LangChain instrumentor. Imported only where LangChain is installed."""
