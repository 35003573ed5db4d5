"""The limits that the guest enforces: deadlines, the disk, and the watchdog."""
