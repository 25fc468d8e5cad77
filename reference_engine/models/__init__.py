"""Checkpoints, and the models that run them: the native decoder, or else transformers' own classes."""
