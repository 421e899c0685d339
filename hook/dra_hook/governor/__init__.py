"""Measures each share through NVML, divides the GPU's time, and corrects the hook's memory estimates."""

from dra_hook.governor.loop import Governor

__all__ = ["Governor"]
