"""Several processes: starting them, agreeing among them, and DeepSpeed."""
