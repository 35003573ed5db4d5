"""Running one command: from the caller's arguments to its result."""
