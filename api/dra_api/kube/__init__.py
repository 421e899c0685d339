"""Talks to the API server, in raw JSON: the client's models drop unknown fields and are slow to build."""
