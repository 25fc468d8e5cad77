"""A conformance suite for attention backends."""
