"""What happens under `Attention.plan` and `Attention.run`."""
