"""The kubelet's gRPC contracts. `make stubs` regenerates the Python from the .proto files."""
