"""Source that is sent into a sandbox, to try a solution there."""
