"""Frozen views of the Kubernetes objects that Aliquot reads. Raw JSON stops here."""
