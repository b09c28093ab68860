"""Loading models, the format of checkpoints, and the output folder."""
