"""Installing packages: in a sandbox of their own, into a layer that is cached and then mounted."""
