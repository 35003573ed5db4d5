"""The template: a started interpreter that forks each sandbox's guest."""
