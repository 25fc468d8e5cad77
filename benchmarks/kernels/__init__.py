"""Timing each backend's kernels on workloads."""
