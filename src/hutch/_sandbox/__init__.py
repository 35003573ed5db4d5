"""Sandboxes: written once as coroutines on hutch's own loop, behind two thin facades."""
