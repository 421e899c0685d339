"""The commands that answer questions about a cluster, with whatever rights their user has."""
