"""What requests say: their parts, the steps and tool calls that they add to a conversation, and their sizes."""
