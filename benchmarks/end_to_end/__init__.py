"""Timing whole engines on requests."""
