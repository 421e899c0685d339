"""Installs conda-forge packages through py-rattler, so that users need no conda."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from dra_api.errors import AliquotError
from dra_driver.console import messages
from dra_driver.sandbox.downloads.cache import cache_dir, cached


def install(name: str, specs: Sequence[str]) -> Path:
    """Returns a prefix that holds the packages and what they depend on."""

    def fill(prefix: Path) -> None:
        messages.print(f"Downloading from conda-forge, once: {', '.join(specs)}")
        try:
            asyncio.run(_install(specs, prefix))
        except Exception as error:  # py-rattler's exceptions share no base class
            raise AliquotError(
                f"can't download {name} from conda-forge: {str(error).strip()}\n"
                "Check the network and HTTPS_PROXY, then try again; finished downloads are kept."
            ) from error

    return cached(name, sorted(specs), fill)


async def _install(specs: Sequence[str], prefix: Path) -> None:
    import rattler

    records = await rattler.solve(
        ["conda-forge"],
        specs,
        gateway=rattler.Gateway(cache_dir=cache_dir() / "conda" / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    total = sum(record.size or 0 for record in records)
    messages.print(f"  {len(records)} packages, {total >> 20} MiB")
    await rattler.install(records, prefix, cache_dir=cache_dir() / "conda" / "packages", show_progress=True)
