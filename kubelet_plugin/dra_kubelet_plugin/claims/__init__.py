"""From an allocated claim to the files that its containers need."""
