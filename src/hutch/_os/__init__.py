"""Thin wrappers of the operating system, for caller and guest. `_guest`'s import rule applies."""
