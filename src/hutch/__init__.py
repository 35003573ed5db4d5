"""Run code that an AI agent wrote, without trusting it."""
