"""What is built into the CPython component. It runs as WebAssembly, and imports none of hutch."""
