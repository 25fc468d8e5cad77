"""Which sequences run in each step, and which pages of the KV cache they hold. All of it runs on the host."""
