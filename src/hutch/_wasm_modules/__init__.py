"""Loading, parsing and caching WebAssembly modules. Nothing here runs one."""
