"""The `wasm` backend."""
