"""A paged-KV engine."""
