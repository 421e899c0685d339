"""The whole story in a few minutes, on a throwaway cluster with one simulated card."""
