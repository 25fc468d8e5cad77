"""Choosing cases, and making their tensors."""
