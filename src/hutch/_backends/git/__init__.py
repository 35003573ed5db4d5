"""Git repositories in the host's folders. Their files are read here; git itself is never run."""
