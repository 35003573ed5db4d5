"""The `microvm` backend: a kernel for each sandbox, under a QEMU that `native` confines."""
