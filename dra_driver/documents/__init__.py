"""Reads users' manifests as kubectl would, and edits their text in place."""
