"""The interpreter's C functions and libc's, called with the GIL held."""

import ctypes

capi = ctypes.PyDLL(None)

IS_GLIBC = hasattr(capi, "gnu_get_libc_version")
