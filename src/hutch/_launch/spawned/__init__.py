"""Shared by the backends that start a new interpreter as the guest of each sandbox."""
