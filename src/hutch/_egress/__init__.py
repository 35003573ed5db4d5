"""The proxy that is a sandbox's only way out, when it may reach some hosts and not others."""
