"""Warm start: making a fork of a started interpreter behave as `python SCRIPT`."""
