"""The host's folders in a sandbox: which are mounted, and keeping their repositories safe."""
