"""Planning a sandbox in Linux namespaces, for `native`, `bubblewrap` and `microvm`."""
