"""The seccomp user-notification supervisor of `landlock`."""
