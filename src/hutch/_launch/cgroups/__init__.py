"""Finding a place for hutch's cgroups, and metering sandboxes with them."""
