"""Sandboxes kept ready for their users."""
