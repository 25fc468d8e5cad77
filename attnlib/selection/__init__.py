"""Choosing among backends: by what they declare, what works here, and what was measured fastest."""
