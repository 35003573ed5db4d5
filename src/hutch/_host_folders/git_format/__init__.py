"""Parsers for git's own files. git itself is never run."""
