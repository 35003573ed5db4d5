"""Building the seccomp programs that a guest installs."""
