"""The HTTP routes of `hutch serve`."""
