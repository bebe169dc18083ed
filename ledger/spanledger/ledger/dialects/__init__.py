"""One reader for each producer of GenAI spans. Nothing outside this package knows about producers."""
