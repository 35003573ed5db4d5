"""The `host` backend: limits and cleanup, with no isolation."""
