"""Timing of attention workloads."""
