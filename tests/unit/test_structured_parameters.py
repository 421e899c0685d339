import pytest

from dra_api.names import DRIVER
from tests.support.objects import (
    ATTRIBUTES,
    claim,
    device_class,
    first_available,
    for_requests,
    option,
    pod,
    request,
)
from tests.support.world import World, node_objects

A40, A100 = (f'{ATTRIBUTES}.productName.contains("{model}")' for model in ("A40", "A100"))


def test_a_claim_overrides_its_class_field_by_field_and_requests_narrow_an_entry():
    world = World("A40")
    world.put(device_class("small", memory="4Gi", cores=10))
    requests = [request(name, device_class="small") for name in "abc"]
    world.submit(
        "job", *requests, cores=20, config=[for_requests("b", memory="1Gi"), for_requests("c", cores=0)]
    )
    got = {share.request: (share.memory_mib, share.cores) for share in world.shares("job")}
    assert got == {"a": (4096, 20), "b": (1024, 20), "c": (4096, 0)}


def test_count_means_distinct_gpus_on_one_node():
    world = World("A40", "2xA40")
    assert world.submit("pair", request(count=2), memory="1Gi") == "node-1 gpu-0 gpu-1"
    assert world.submit("three", request(count=3), memory="1Gi") is None
    assert "Waiting won't help. Ask for 2 GPUs" in world.said("three")


def test_all_takes_every_matching_gpu_of_a_node_or_none():
    world = World("2xA40,A100")
    world.submit("blocker", request(where=f"{ATTRIBUTES}.index == 1"))
    assert world.submit("all", request(where=A40, allocationMode="All"), memory="1Gi") is None
    world.end("blocker")
    assert world.where("all") == "node-0 gpu-0 gpu-1"


def test_all_works_as_a_later_choice():
    choices = first_available("gpu", three=option(A100, count=3), rest=option(allocationMode="All"))
    assert World("A40,A100").submit("job", choices) == "node-0 gpu-0 gpu-1"


def test_a_first_choice_on_any_node_beats_a_second_choice():
    world = World("A40", "A100")
    choices = first_available("gpu", big=option(A100), small=option(A40))
    assert world.submit("one", choices) == "node-1 gpu-0"
    assert world.submit("two", choices, config=[for_requests("gpu/small", memory="2Gi")]) == "node-0 gpu-0"
    assert [(share.request, share.memory_mib) for share in world.shares("two")] == [("gpu/small", 2048)]


@pytest.mark.parametrize(
    ("kind", "expected"), [("matchAttribute", "gpu-1 gpu-2"), ("distinctAttribute", "gpu-0 gpu-1")]
)
def test_constraints_between_requests(kind, expected):
    constraints = [{kind: f"{DRIVER}/productName"}]
    assert (
        World("A40,2xA100").submit("job", request("a"), request("b"), constraints=constraints)
        == f"node-0 {expected}"
    )


def test_a_constraint_that_no_node_meets_is_named():
    world = World("A40,A100")
    world.submit("job", request("a"), request("b"), constraints=[{"matchAttribute": f"{DRIVER}/productName"}])
    assert f"within the constraints on {DRIVER}/productName" in world.said("job")


def test_admin_access_joins_a_full_gpu_and_takes_nothing():
    world = World("A40")
    world.submit("monitor", request(adminAccess=True))
    assert (
        world.submit("whole") == world.submit("second-monitor", request(adminAccess=True)) == "node-0 gpu-0"
    )


def test_a_tainted_gpu_needs_a_toleration_which_the_result_keeps():
    world = World()
    node, published = node_objects("node-0", "A40")
    published["spec"]["devices"][0]["taints"] = [{"key": "repair", "effect": "NoExecute"}]
    world.put(node, published)
    assert world.submit("plain") is None
    assert "repair:NoExecute" in world.said("plain")
    toleration = {"key": "repair", "operator": "Exists", "tolerationSeconds": 60}
    assert world.submit("tolerant", request(tolerations=[toleration]))
    (result,) = world.stored["ResourceClaim", "tolerant"]["status"]["allocation"]["devices"]["results"]
    assert result["tolerations"] == [toleration]


def test_a_percentage_is_of_the_card_that_it_lands_on():
    world = World("RTX2060,A100")
    world.submit("job", request(count=2), memory="25%")
    assert sorted(share.memory_mib for share in world.shares("job")) == [1536, 20480]
    world.submit("tiny", memory="1%")
    assert [share.memory_mib for share in world.shares("tiny")] == [819]


def test_capacity_requests_work_like_a_share():
    world = World("A40")
    world.submit("job", request(capacity={"requests": {"memory": "1G", f"{DRIVER}/cores": "30"}}), cores=30)
    assert [(share.memory_mib, share.cores) for share in world.shares("job")] == [(954, 30)]


def test_all_of_a_pods_claims_go_to_one_node_and_a_shared_claim_ties_the_next_pod():
    world = World("RTX2060", "2xRTX2060")
    world.put(claim("a", memory="5Gi"), claim("b", memory="5Gi"), pod("first", "a", "b"))
    world.settle()
    assert {world.where("a"), world.where("b")} == {"node-1 gpu-0", "node-1 gpu-1"}
    world.put(claim("c", memory="2Gi"), pod("second", "a", "c"))
    world.settle()
    assert world.where("c") is None
    assert "On 1 node, the pod's claim a is not available" in world.said("second")


@pytest.mark.parametrize(
    ("requests", "more", "advice"),
    [
        ([], {"memory": "64Mi"}, 'spec.devices.config[0].opaque.parameters.memory: "64Mi" is too small'),
        ([], {"swap": True, "cores": 10}, "swap can't go with cores: 10"),
        ([request(device_class="gpu.aliquot.dv")], {"memory": "1Gi"}, "no DeviceClass gpu.aliquot.dv"),
        ([request(), request("nic", device_class="nic")], {}, "Move that request to a claim of its own"),
        ([request(count=33)], {}, "a claim can hold 32 devices"),
        ([request(somethingNew=True)], {}, "exactly.somethingNew: this release can't honour it"),
        ([request(where="url('a').getHost() == ''")], {}, "undeclared reference to 'url'"),
        ([request(capacity={"requests": {"memory": "1024"}})], {}, "Did you mean 1024Mi?"),
        ([request(capacity={"requests": {"shares": "1"}})], {}, "Ask for memory or cores"),
        ([request(capacity={"requests": {"memory": "1Gi"}})], {"memory": "2Gi"}, "Keep one of them"),
        ([], {"constraints": [{}]}, "needs the feature gate DRAConsumableCapacity"),
    ],
)
def test_what_cant_be_honoured_gets_an_event_and_others_go_on(requests, more, advice):
    world = World("A40")
    world.put({"kind": "DeviceClass", "metadata": {"name": "nic"}, "spec": {}})
    assert world.submit("bad", *requests, **more) is None
    for kind in ("Pod", "ResourceClaim"):
        assert world.said("bad", kind).startswith("GpuClaimInvalid: claim ml/bad")
        assert advice in world.said("bad", kind)
    assert world.submit("good", memory="1Gi")


def test_a_bad_claim_is_told_before_any_pod_uses_it_and_another_drivers_is_left_alone():
    world = World("A40")
    world.put(claim("bad", memory=1024), {"kind": "DeviceClass", "metadata": {"name": "nic"}, "spec": {}})
    assert world.submit("other", request(device_class="nic")) is None
    assert list(world.events) == [("ResourceClaim", "bad")]


def test_a_claim_goes_ahead_once_its_class_exists():
    world = World("A40")
    world.submit("job", request(device_class="small.aliquot.dev"))
    world.put(device_class("small.aliquot.dev", memory="1Gi"))
    world.settle()
    assert world.where("job")


def test_a_selector_that_fails_on_one_gpu_is_reported_and_spares_the_others():
    world = World("2xA40")
    expression = f"1 / {ATTRIBUTES}.index == 1"
    assert world.submit("first", request(where=expression)) == "node-0 gpu-1"
    world.submit("typo", request(where=f"{ATTRIBUTES}.product == 'A40'"))
    assert 'exactly.selectors[0]: Key not found in map : "product"' in world.said("typo")


def test_a_costly_selector_is_refused():
    world, numbers = World("A40"), str(list(range(40)))
    world.submit("costly", request(where=f"{numbers}.all(a, {numbers}.all(b, {numbers}.all(c, true)))"))
    assert "too costly" in world.said("costly")


def test_a_slow_selector_on_a_large_fleet_takes_turns_with_other_claims():
    world = World(*["8xA40"] * 200)
    slow = f"{list(range(200))}.exists(n, {ATTRIBUTES}.uuid == string(n))"
    world.put(claim("slow", request(where=slow)), pod("slow"))
    assert world.submit("quick", memory="1Gi")
    assert not world.events["Pod", "slow"]
    world.settle(60)
    assert "1600 don't match the selectors" in world.said("slow")


def test_a_hard_claim_of_32_requests_gets_a_bounded_answer():
    world = World(*["8xRTX2060"] * 50)
    sizes = [for_requests(f"r{number}", memory=f"{1230 + number}Mi", cores=26) for number in range(32)]
    assert world.submit("hard", *(request(f"r{number}") for number in range(32)), config=sizes) is None
    assert "Use fewer requests or constraints" in world.said("hard")


def test_32_like_requests_fill_a_node_exactly():
    requests = [request(f"r{number}") for number in range(32)]
    assert World("8xRTX2060").submit("full", *requests, memory="25%")
