"""hutch's place in the caller's process: its event loop, the bridge to it, and fork handling."""
