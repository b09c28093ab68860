"""Audio classification: one label for a clip."""
