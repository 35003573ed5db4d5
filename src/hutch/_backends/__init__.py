"""The registry, and one package for each backend. Backends never import one another."""
