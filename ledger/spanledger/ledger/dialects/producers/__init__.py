"""A reader for each library that writes spans. `conventions.py` has the base class, and `registry.py` chooses one."""
