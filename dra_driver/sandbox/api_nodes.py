"""Nodes that exist only in the API. Pods are allocated and bound on them, but never start."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from dra_api.kube.client import NODES, SLICES, Api
from dra_api.names import Allocator
from dra_api.objects.meta import Json
from dra_hook.simulator import Behaviour, Model, simulated_uuid
from dra_kubelet_plugin.devices import slice_specs
from dra_kubelet_plugin.discovery import ARCHITECTURES, Card


def simulated_cards(node: str, models: Sequence[Model]) -> dict[str, Card]:
    return {
        f"gpu-{index}": Card(
            uuid=simulated_uuid(node, index),
            index=index,
            minor=index,
            product=model.product,
            memory_mib=model.memory_mib,
            architecture=ARCHITECTURES[model.architecture],
            compute_capability=model.compute_capability,
            driver_version=Behaviour.driver_version,
            cuda_version="13.0",
            pci_address=f"0000:{0x10 + index:02x}:00.0",
            numa_node=2 * index // len(models),
        )
        for index, model in enumerate(models)
    }


def node_json(name: str) -> Json:
    room = {"cpu": "128", "memory": "1Ti", "pods": "250"}
    status = {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]}
    labels = {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux"}
    return {"metadata": {"name": name, "labels": labels}, "status": status}


def add_node(api: Api, name: str, models: Sequence[Model], allocator: Allocator) -> None:
    node = api.create(NODES.path(), node_json(name))
    owner = {"apiVersion": "v1", "kind": "Node", "name": name, "uid": node["metadata"]["uid"]}
    for number, spec in enumerate(slice_specs(name, simulated_cards(name, models), allocator)):
        metadata = {"name": f"{name}-{number}", "ownerReferences": [owner]}
        api.create(
            SLICES.path(), {"metadata": metadata, "spec": spec | {"pool": spec["pool"] | {"generation": 1}}}
        )


def add_nodes(api: Api, count: int, models: Sequence[Model], allocator: Allocator) -> None:
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: add_node(api, f"api-node-{number}", models, allocator), range(count)))
