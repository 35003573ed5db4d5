"""Warm start, shared by the backends whose guests are forks of a template."""
