"""Copies of a whole workspace: in a file, or in another sandbox."""
