"""The `firejail` backend: through the installed, set-uid `firejail`."""
