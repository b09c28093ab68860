"""The device's side: forward passes, losses and tasks."""
