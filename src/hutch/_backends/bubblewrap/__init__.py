"""The `bubblewrap` backend: namespaces, through the installed `bwrap`."""
