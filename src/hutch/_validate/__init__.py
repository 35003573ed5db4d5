"""Advice about code that looks destructive. Plain logic: nothing here runs or opens anything."""
