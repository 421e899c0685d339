"""The command line. Each command imports what it needs when it runs, so that `--help` is quick."""

import signal
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from dra_api.errors import AliquotError

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
sandbox = typer.Typer(
    no_args_is_help=True, help="A real one-node Kubernetes with simulated GPUs. Needs root."
)
app.add_typer(sandbox, name="sandbox")

CommandLine = Annotated[list[str], Argument(metavar="-- CMD...", show_default=False)]
Kubeconfig = Annotated[str | None, Option(help="Defaults to the pod's service account, or to $KUBECONFIG.")]
Context = Annotated[str | None, Option(help="The kubeconfig's context.")]
Port = Annotated[int, Option(min=0, max=65535, help="Serves /healthz, /readyz and /metrics; 0 for none.")]
NodeName = Annotated[str, Argument(metavar="NODE", show_default=False)]
GpuName = Annotated[
    str, Argument(metavar="GPU", help="A device name, index, UUID or PCI address.", show_default=False)
]
PASS_THROUGH = {"allow_interspersed_args": False}


class AllocatorChoice(StrEnum):
    controller = "controller"
    scheduler = "scheduler"


class PlacementChoice(StrEnum):
    binpack = "binpack"
    spread = "spread"


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("aliquot-dra"))
        raise typer.Exit


@app.callback()
def aliquot(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Lets Kubernetes pods share NVIDIA GPUs, with limits that hold."""


@app.command()
def demo() -> None:
    """Show pods sharing a simulated GPU on a throwaway cluster."""
    from dra_driver.demo.story import run_demo

    run_demo()


@app.command("exec", context_settings=PASS_THROUGH)
def execute(
    command: CommandLine,
    gpu: Annotated[str, Option(metavar="ID", help="An index, a UUID or a PCI address.")] = "0",
    simulate: Annotated[
        str | None, Option(metavar="MODEL", help="Use a simulated card, such as A40.")
    ] = None,
    memory: Annotated[str | None, Option(metavar="Q", help="Such as 4Gi or 25%. Defaults to all.")] = None,
    cores: Annotated[str | None, Option(metavar="N", help="Percent of the GPU's time.")] = None,
) -> None:
    """Hold one command to a share of a GPU, with no Kubernetes."""
    from dra_driver.commands.execute import execute_in_share

    raise typer.Exit(execute_in_share(command, gpu, simulate, memory, cores))


@app.command()
def cordon(node: NodeName, gpu: GpuName, kubeconfig: Kubeconfig = None, context: Context = None) -> None:
    """Stop offering one GPU of a node. Its running pods stay."""
    from dra_api.kube.client import Api
    from dra_driver.commands.cordon import set_cordon

    set_cordon(Api.connect(kubeconfig, context), node, gpu, cordoned=True)


@app.command()
def uncordon(node: NodeName, gpu: GpuName, kubeconfig: Kubeconfig = None, context: Context = None) -> None:
    """Offer a cordoned GPU again."""
    from dra_api.kube.client import Api
    from dra_driver.commands.cordon import set_cordon

    set_cordon(Api.connect(kubeconfig, context), node, gpu, cordoned=False)


@app.command(hidden=True)
def pre_delete(namespace: str, kubeconfig: Kubeconfig = None, context: Context = None) -> None:
    """What the chart's Job does before `helm uninstall`."""
    from dra_api.kube.client import Api
    from dra_driver.commands.pre_delete import prepare_for_uninstall

    prepare_for_uninstall(Api.connect(kubeconfig, context), namespace)


@sandbox.command()
def up(
    gpus: Annotated[str, Option(help="Such as 8xA40 or 2xA40,H100.")] = "RTX2060",
    api_nodes: Annotated[int, Option(min=0, help="More nodes with those GPUs, in the API only.")] = 0,
    feature_gates: Annotated[str, Option(metavar="NAME=true,...")] = "",
    values: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="A chart value.")] = None,
) -> None:
    """Start the cluster, with the chart installed."""
    from dra_driver.commands.sandbox import start
    from dra_driver.sandbox.lifecycle import Options

    start(Options(gpus, api_nodes, feature_gates, values or ()))


@sandbox.command(context_settings=PASS_THROUGH)
def run(command: CommandLine) -> None:
    """Run a command with the sandbox's kubectl, helm and KUBECONFIG."""
    from dra_driver.programs import replace_process
    from dra_driver.sandbox.state import Sandbox

    replace_process(command, Sandbox.chosen().environment())


@sandbox.command()
def down() -> None:
    """Remove the cluster and all of its state."""
    from dra_driver.commands.sandbox import remove

    remove()


@app.command()
def controller(
    namespace: Annotated[str, Option("--namespace", "-n", help="Where its Lease is.")] = "aliquot",
    placement: Annotated[
        PlacementChoice, Option(help="For claims that name none.")
    ] = PlacementChoice.binpack,
    port: Port = 8080,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Run the daemon that allocates claims."""
    from dra_api.kube.client import Api
    from dra_controller.daemon import Controller
    from dra_driver.telemetry import running_daemon

    with running_daemon("aliquot-controller") as stop:
        Controller(Api.connect(kubeconfig, context), namespace, placement.value).run(port, stop)


@app.command()
def plugin(
    node: Annotated[str, Option(help="This node's name in the cluster.")],
    allocator: AllocatorChoice = AllocatorChoice.controller,
    host_root: Annotated[Path, Option(help="Where the host's files are mounted.")] = Path("/"),
    driver_root: Annotated[Path | None, Option(help="The NVIDIA driver's root on the host.")] = None,
    kubelet_dir: Path = Path("/var/lib/kubelet"),
    gpus: Annotated[str, Option(metavar="JSON", help="The chart's rules for which GPUs to offer.")] = "[]",
    unified_memory: Annotated[
        str | None, Option(metavar="Q", help="For cards with no memory figure.")
    ] = None,
    evict: Annotated[bool, Option(help="Evict a pod that is past its memory limit.")] = False,
    port: Port = 8080,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Run the daemon that offers a node's GPUs and prepares its claims."""
    from dra_api.kube.client import Api
    from dra_driver.telemetry import running_daemon
    from dra_kubelet_plugin.daemon import Plugin
    from dra_kubelet_plugin.settings import Settings, read_unified_memory

    roots = (host_root, driver_root and driver_root.absolute(), kubelet_dir)
    unified_mib = read_unified_memory(unified_memory)
    settings = Settings(
        node, allocator.value, *roots, selection=gpus, unified_memory_mib=unified_mib, evict=evict
    )
    with running_daemon("aliquot-plugin") as stop:
        Plugin(Api.connect(kubeconfig, context), settings).run(port, stop)


def main() -> None:
    for ending in (signal.SIGTERM, signal.SIGHUP):  # so that whatever was started is cleaned up
        if signal.getsignal(ending) == signal.SIG_DFL:
            signal.signal(ending, lambda number, _: sys.exit(128 + number))
    try:
        app()
    except (AliquotError, OSError) as error:
        sys.exit(f"error: {error}")
