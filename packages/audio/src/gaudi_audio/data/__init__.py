"""The host's side: from rows to batches."""
