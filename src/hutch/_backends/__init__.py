"""What a backend is, how one is chosen, and those that come with hutch."""
