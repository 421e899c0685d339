"""The `aliquot` command. Internal: not a public Python API."""
