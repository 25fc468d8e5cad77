"""Running one case, and comparing its results with the oracle."""
