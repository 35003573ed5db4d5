"""The `seatbelt` backend: a guest under a profile of macOS's own sandbox."""
