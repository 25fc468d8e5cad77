"""One module per library. Each exports `BACKEND`, and imports its library only when a kernel is built."""
