"""What hutch keeps on the host's disk: workspaces, and files that are written atomically."""
