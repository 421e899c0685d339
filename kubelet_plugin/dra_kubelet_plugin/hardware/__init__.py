"""What the node has: its driver, its cards and their health."""
