"""Watches the shares from outside, and reports in events and metrics."""
