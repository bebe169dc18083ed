"""What a call costs, offline, in integer nano-dollars."""
