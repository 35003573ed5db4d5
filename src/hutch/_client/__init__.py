"""The host side of a guest, shared by every backend that only has to launch one."""
