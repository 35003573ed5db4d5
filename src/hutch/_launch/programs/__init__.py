"""Which of the host's programs, libraries and variables a sandbox gets."""
