"""Fast forms of single ops, each with a plain twin."""
