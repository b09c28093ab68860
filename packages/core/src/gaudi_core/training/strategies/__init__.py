"""Where weights and gradients live: on one device, replicated, or sharded."""
