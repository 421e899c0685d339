"""NVIDIA's own libraries and headers, and other systems' loaders, installed into the download cache."""

import platform

from dra_api.errors import AliquotError
from dra_driver.sandbox.downloads import conda, debian
from tests.support.prerequisites import unavailable

DRIVER_RELEASES = ("12.9.1", "13.2.0")


def _find(install, pattern):
    try:
        tree = install()
    except AliquotError as error:
        unavailable(str(error))
    return min(tree.glob(pattern))


def real_libcuda(release):
    specs = [f"cuda-compat {release}.*"]
    return _find(lambda: conda.install(f"libcuda-{release}", specs), "cuda-compat/libcuda.so.1")


def real_headers():
    specs = ["cuda-cudart-dev 13.2.*", "cuda-nvml-dev 13.2.*"]
    return _find(lambda: conda.install("cuda-headers", specs), "targets/*/include")


def real_nvidia_smi():
    return _find(
        lambda: debian.unpack("nvidia-smi", ["nvidia-smi"], components=["non-free"]), "usr/lib/**/nvidia-smi"
    )


def old_glibc():
    """The folder of glibc 2.17's loader and libraries."""
    sysroot = "sysroot_linux-64" if platform.machine() == "x86_64" else "sysroot_linux-aarch64"
    return _find(lambda: conda.install("glibc", [f"{sysroot} 2.17.*"]), "*/sysroot/lib64/libc.so.6").parent


def musl_loader():
    return _find(lambda: debian.unpack("musl", ["musl"]), "**/*-linux-musl/libc.so")


def debian_driver():
    packages = ["libcuda1", "libnvidia-ml1", "libnvidia-ptxjitcompiler1", "nvidia-smi"]
    return _find(lambda: debian.unpack("nvidia-driver", packages, components=["non-free"]), "usr").parent


def promtool():
    return _find(lambda: debian.unpack("promtool", ["promtool"], "trixie"), "usr/bin/promtool")
