"""What is built into the CPython component. It runs as WebAssembly, without the rest of hutch."""
