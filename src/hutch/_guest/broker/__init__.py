"""The processes that keep the caller's rights, to do what a sandbox needs done outside it."""
