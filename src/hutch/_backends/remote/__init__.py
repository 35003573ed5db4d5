"""The `remote` backend: sandboxes that live in `hutch serve`."""
