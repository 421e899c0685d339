"""Manifests for a pod with a share of its own."""

from collections.abc import Mapping, Sequence

from dra_api.names import DRIVER
from dra_api.objects.meta import Json
from dra_api.share import share_config


def claim_template(name: str, share: Mapping[str, object]) -> Json:
    requests = [{"name": "gpu", "exactly": {"deviceClassName": DRIVER}}]
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaimTemplate",
        "metadata": {"name": name},
        "spec": {"spec": {"devices": {"requests": requests, "config": [share_config(share)]}}},
    }


def claiming_pod(name: str, template: str, image: str, command: Sequence[str]) -> Json:
    container = {
        "name": "main",
        "image": image,
        "command": list(command),
        "resources": {"claims": [{"name": "gpu"}]},
    }
    claims = [{"name": "gpu", "resourceClaimTemplateName": template}]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name},
        "spec": {"restartPolicy": "Never", "containers": [container], "resourceClaims": claims},
    }
