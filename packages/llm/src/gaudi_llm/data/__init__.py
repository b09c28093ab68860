"""From a user's rows of text to batches of tokens."""
