"""Probing what each backend enforces on this machine."""
