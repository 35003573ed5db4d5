"""The `docker` and `gvisor` backends. Only `engine` imports aiodocker."""
