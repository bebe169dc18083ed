"""The stages of reading a span. `dialects/reading.py` lists them in order."""
