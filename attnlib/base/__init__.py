"""What every other part of the core builds on. Nothing here knows of a `Spec` or a `Backend`."""
