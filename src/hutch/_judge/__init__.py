"""Judging a solution against its cases."""
