"""What the caller and its other processes agree on: framing and typed messages."""
