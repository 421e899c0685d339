"""What the controller and the kubelet plugin agree on. Internal: not a public Python API."""
