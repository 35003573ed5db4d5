"""Disarming the git repositories that sandboxed code leaves in a writable folder."""
