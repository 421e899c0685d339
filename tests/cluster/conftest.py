import pytest


@pytest.fixture
def space(cluster):
    """A namespace of its own in the module's cluster, emptied afterwards."""
    with cluster.namespace({"resource.kubernetes.io/admin-access": "true"}) as namespace:
        yield namespace
