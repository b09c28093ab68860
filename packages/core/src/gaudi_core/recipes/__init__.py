"""What the task packages' commands share."""
