"""The `main` of each guest that is a new interpreter, and not a fork of a template."""
