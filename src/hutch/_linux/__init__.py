"""Namespaces, mounts, cgroups and seccomp. The import rule of `hutch._guest` holds here too."""
