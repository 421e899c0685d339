"""Allocates ResourceClaims. Internal: not a public Python API."""
