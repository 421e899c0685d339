"""The Python side of the preloaded hook and the simulator. Internal: not a public Python API."""
