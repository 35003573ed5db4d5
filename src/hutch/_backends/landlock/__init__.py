"""Landlock, seccomp and a watchdog, for machines without user namespaces."""
