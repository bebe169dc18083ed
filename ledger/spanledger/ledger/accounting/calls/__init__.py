"""From a trace's spans to priced calls. `counting.calls_in` is the entry point."""
