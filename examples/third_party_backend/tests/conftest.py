pytest_plugins = ["attnlib.conformance.plugin"]
