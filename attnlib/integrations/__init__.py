"""attnlib inside other engines. Each subpackage imports its engine only when `register` is called."""
