"""The sandbox's first process: it serves the host's requests and starts commands."""
