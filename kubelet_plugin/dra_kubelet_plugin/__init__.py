"""Offers a node's GPUs and prepares claims for the kubelet. Internal: not a public Python API."""
