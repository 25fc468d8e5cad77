"""Between text and tokens: prompts, detokenized output, and the grammars that constrain it."""
