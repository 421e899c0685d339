"""Fetches programs from conda-forge and Debian into a cache. Nothing is installed system-wide."""

from dra_driver.sandbox.downloads import conda, debian
from dra_driver.sandbox.downloads.cache import cache_dir

__all__ = ["cache_dir", "conda", "debian"]
