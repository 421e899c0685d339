"""A real one-node Kubernetes in private namespaces, with simulated GPUs."""
