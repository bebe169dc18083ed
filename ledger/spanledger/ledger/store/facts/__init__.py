"""What was received: storing facts and message text, indexing their calls, and loading them again."""
