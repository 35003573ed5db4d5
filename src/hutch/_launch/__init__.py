"""What the local backends share to launch a guest. It all runs in the caller's process."""
