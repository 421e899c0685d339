"""Kubernetes objects for tests, as JSON."""

from dra_api.names import ALLOCATOR_SELECTOR, DRIVER
from dra_api.share import share_config
from dra_driver.sandbox.images import WORKLOAD_IMAGE

ATTRIBUTES = f'device.attributes["{DRIVER}"]'


def cel(*expressions):
    return [{"cel": {"expression": expression}} for expression in expressions]


def device_class(name=DRIVER, *expressions, **defaults):
    spec = {"selectors": cel(f'device.driver == "{DRIVER}"', ALLOCATOR_SELECTOR, *expressions)}
    spec |= {"config": [share_config(defaults)]} if defaults else {}
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "DeviceClass",
        "metadata": {"name": name},
        "spec": spec,
    }


def option(where=None, device_class=DRIVER, **fields):
    return {"deviceClassName": device_class, **({"selectors": cel(where)} if where else {}), **fields}


def request(name="gpu", **fields):
    return {"name": name, "exactly": option(**fields)}


def first_available(name, **options):
    return {"name": name, "firstAvailable": [{"name": key, **value} for key, value in options.items()]}


def for_requests(*names, **share):
    return share_config(share) | {"requests": list(names)}


def claim(name, *requests, constraints=(), config=(), **share):
    devices = {
        "requests": list(requests or [request()]),
        "constraints": list(constraints),
        "config": [*([share_config(share)] if share else []), *config],
    }
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaim",
        "metadata": {"name": name},
        "spec": {"devices": devices},
    }


def template(claim):
    return claim | {"kind": "ResourceClaimTemplate", "spec": {"spec": claim["spec"]}}


def pod(name, *claims, command=("workload", "report", "hold"), container=None, labels=None, **spec):
    """With no claims named, it uses the one of its own name."""
    claims = claims or (name,)
    main = {"name": "main", "image": WORKLOAD_IMAGE, "command": list(command), **(container or {})}
    main["resources"] = main.get("resources", {}) | {"claims": [{"name": one} for one in claims]}
    uses = [{"name": one, "resourceClaimName": one} for one in claims]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": labels or {}},
        "spec": {"containers": [main], "resourceClaims": uses, "restartPolicy": "Never", **spec},
    }


def quota(name="team", **hard):
    limits = {f"{DRIVER}/{key}": str(amount) for key, amount in hard.items()}
    return {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": name}, "spec": {"hard": limits}}
