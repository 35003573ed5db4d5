"""Linux namespaces, cgroups and seccomp, with warm start."""
