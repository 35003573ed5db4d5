"""Serving sandboxes to other programs."""
