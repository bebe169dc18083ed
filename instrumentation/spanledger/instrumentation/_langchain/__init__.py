"""Our corrections to the stock LangChain instrumentor. Only `handler` needs LangChain in order to be imported."""
