"""The confinement sequence, its steps, and the check that they took effect."""
