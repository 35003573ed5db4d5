"""Plain values: policies, results, events, errors and languages."""
