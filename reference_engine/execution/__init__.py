"""Loading a model onto its devices, and running the scheduler's steps there."""
