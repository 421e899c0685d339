"""`aliquot sandbox up` and `down`."""

from dra_driver.console import messages
from dra_driver.sandbox import lifecycle
from dra_driver.sandbox.images import WORKLOAD_IMAGE
from dra_driver.sandbox.state import NODE, Sandbox


def start(options: lifecycle.Options) -> None:
    sandbox = Sandbox.chosen()
    lifecycle.up(sandbox, options)
    messages.print(
        f"The sandbox is up: {NODE} has simulated GPUs ({options.gpus}), and the image {WORKLOAD_IMAGE}.\n"
        "  Use it:     aliquot sandbox run -- kubectl get resourceslices\n"
        f"  or:         export KUBECONFIG={sandbox.kubeconfig}\n"
        "  Remove it:  aliquot sandbox down"
    )


def remove() -> None:
    sandbox = Sandbox.chosen()
    messages.print(
        "Removed the sandbox." if lifecycle.down(sandbox) else f"There is no sandbox in {sandbox.folder}."
    )
