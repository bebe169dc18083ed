"""The reference agent, which summarises each file of a folder."""
