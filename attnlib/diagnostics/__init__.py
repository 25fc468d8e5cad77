"""Reports on an install: the doctor and the capability matrix."""
