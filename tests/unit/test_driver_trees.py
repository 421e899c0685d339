"""Finding the driver on trees laid out like real hosts', and the CDI specs that come of it."""

import json
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from dra_api.grant import Share
from dra_driver.sandbox.api_nodes import simulated_cards
from dra_hook.mounts import install_hook
from dra_hook.simulator import parse_gpus
from dra_kubelet_plugin.claims import cdi
from dra_kubelet_plugin.hardware.driver import TRIPLET, NoDriver, find_driver
from dra_kubelet_plugin.hardware.edits import driver_edits
from dra_kubelet_plugin.hardware.inventory import Hardware
from tests.support import downloads
from tests.support.compiler import compile_c
from tests.support.prerequisites import unavailable

VERSION = "570.86.15"
CARD = replace(simulated_cards("node", parse_gpus("A40"))["gpu-0"], minor=5)
# The root, its libraries, its programs, and the folder of its device nodes.
LAYOUTS = {
    "ubuntu": ("/", f"usr/lib/{TRIPLET}", "usr/bin", "/dev"),
    "red_hat": ("/", "usr/lib64", "usr/bin", "/dev"),
    "gpu_operator": ("/run/nvidia/driver", f"usr/lib/{TRIPLET}", "usr/bin", "/run/nvidia/driver/dev"),
    "gke": ("/home/kubernetes/bin/nvidia", "lib64", "bin", "/dev"),
}


def touch(host, *paths):
    for path in paths:
        (host / str(path).lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
        (host / str(path).lstrip("/")).touch()


def lay_out(host, layout="ubuntu", version=VERSION):
    root, libraries, programs, devices = LAYOUTS[layout]
    stems = ("libcuda", "libnvidia-ml", "libnvidia-ptxjitcompiler", "libnvidia-gpucomp")
    touch(
        host,
        *(Path(root, libraries, f"{stem}.so.{version}") for stem in stems),
        Path(root, programs, "nvidia-smi"),
    )
    touch(host, *(Path(devices, name) for name in ("nvidia5", "nvidiactl", "nvidia-uvm")))


def spec_for(host):
    driver = find_driver(host, None)
    share = Share(request="gpu/big", device="gpu-0", uuid=CARD.uuid, memory_mib=1024, cores=0)
    device = cdi.CdiDevice(share, Path("/run/aliquot/shares", cdi.share_name("0123-ab", share)), CARD)
    spec = cdi.spec([device], Hardware(driver, {}, (), driver_edits(driver)), install_hook(host / "hook"))
    assert_follows_cdi(json.loads(json.dumps(spec)))
    return spec


def assert_follows_cdi(spec):
    """The rules of version 0.5.0. Runtimes parse strictly."""
    assert spec.keys() == {"cdiVersion", "kind", "devices", "containerEdits"}
    assert spec["cdiVersion"] == "0.5.0"
    assert re.fullmatch(r"[a-z][\w.-]*[a-z0-9]/[a-z][\w-]*[a-z0-9]", spec["kind"])
    allowed = {
        "deviceNodes": {
            "path",
            "hostPath",
            "type",
            "major",
            "minor",
            "fileMode",
            "permissions",
            "uid",
            "gid",
        },
        "mounts": {"hostPath", "containerPath", "options", "type"},
        "hooks": {"hookName", "path", "args", "env", "timeout"},
    }
    for device in spec["devices"]:
        assert device.keys() == {"name", "containerEdits"}
        assert re.fullmatch(r"[A-Za-z0-9][\w.:-]*[A-Za-z0-9]", device["name"])
    for edits in (spec["containerEdits"], *(device["containerEdits"] for device in spec["devices"])):
        assert edits.keys() <= {"env", *allowed}
        assert all(re.match(r"[^=]+=", variable) for variable in edits.get("env", ()))
        for kind, fields in allowed.items():
            for entry in edits.get(kind, ()):
                assert entry.keys() <= fields
                assert all(
                    value.startswith("/") for key, value in entry.items() if key.lower().endswith("path")
                )


def mounted(spec):
    return {mount["containerPath"]: mount["hostPath"] for mount in spec["containerEdits"]["mounts"]}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_libraries_nvidia_smi_and_the_device_by_its_minor(tmp_path, layout):
    lay_out(tmp_path, layout)
    root, libraries, programs, devices = LAYOUTS[layout]
    spec = spec_for(tmp_path)
    for folder in (f"/usr/lib/{TRIPLET}", "/usr/lib64"):
        assert mounted(spec)[f"{folder}/libcuda.so.1"] == str(Path(root, libraries, f"libcuda.so.{VERSION}"))
        assert f"{folder}/libnvidia-gpucomp.so.{VERSION}" in mounted(spec)
    assert mounted(spec)["/usr/bin/nvidia-smi"] == str(Path(root, programs, "nvidia-smi"))
    assert spec["devices"][0]["containerEdits"]["deviceNodes"] == [
        {"path": "/dev/nvidia5", "hostPath": f"{devices}/nvidia5"}
    ]
    assert [node["path"] for node in spec["containerEdits"]["deviceNodes"]] == [
        "/dev/nvidiactl",
        "/dev/nvidia-uvm",
    ]
    assert spec["containerEdits"]["env"] == ["NVIDIA_VISIBLE_DEVICES=void"]


def test_debians_real_packages(tmp_path):
    shutil.copytree(downloads.debian_driver(), tmp_path / "host", symlinks=True)
    mounts = mounted(spec_for(tmp_path / "host"))
    names = {Path(path).name for path in mounts}
    assert names >= {
        "libcuda.so.1",
        "libcuda.so",
        "libnvidia-ml.so.1",
        "libnvidia-ptxjitcompiler.so.1",
        "nvidia-smi",
    }
    assert all((tmp_path / "host" / path[1:]).read_bytes()[:4] == b"\x7fELF" for path in set(mounts.values()))


def test_of_two_versions_it_takes_the_one_in_use(tmp_path):
    lay_out(tmp_path, version="580.1.2")
    lay_out(tmp_path)
    (tmp_path / LAYOUTS["ubuntu"][1] / "libnvidia-ml.so.1").symlink_to(
        f"/elsewhere/libnvidia-ml.so.{VERSION}"
    )
    assert find_driver(tmp_path, None).version == VERSION


def test_with_no_driver_it_says_where_it_looked(tmp_path):
    with pytest.raises(NoDriver, match=r"/run/nvidia/driver.*driverRoot"):
        find_driver(tmp_path, None)


def test_it_has_the_driver_make_missing_control_nodes(tmp_path):
    if os.geteuid() != 0:
        unavailable("chroot needs root")
    lay_out(tmp_path)
    (tmp_path / "dev/nvidia-uvm").unlink()
    (tmp_path / "modprobe.c").write_text(
        '#include <fcntl.h>\nint main(void) { return creat("/dev/nvidia-uvm", 0666) < 0; }'
    )
    compile_c(tmp_path / "usr/bin/nvidia-modprobe", "-static", tmp_path / "modprobe.c", libc="musl")
    driver = find_driver(tmp_path, None)
    driver.create_control_nodes()
    assert "nvidia-uvm" in driver.control_nodes()


def toolkit_spec(version=VERSION):
    library = f"/usr/lib/{TRIPLET}/libcuda.so.{version}"
    hook = {
        "hookName": "createContainer",
        "path": "/usr/bin/nvidia-cdi-hook",
        "args": ["nvidia-cdi-hook", "update-ldcache"],
    }
    edits = {
        "mounts": [
            {"hostPath": library, "containerPath": library, "options": ["ro", "rbind"], "newField": 1}
        ],
        "hooks": [hook],
        "deviceNodes": [{"path": "/dev/nvidia0"}],
        "additionalGids": [44],
    }
    return yaml.safe_dump({"cdiVersion": "0.7.0", "kind": "nvidia.com/gpu", "containerEdits": edits})


@pytest.mark.parametrize(
    ("text", "has_hook", "used"),
    [
        (toolkit_spec(), True, True),
        ("\ufeff" + toolkit_spec().replace("\n", "\r\n"), True, True),
        (toolkit_spec(), False, False),
        (toolkit_spec("550.1.2"), True, False),
        *(
            (broken, True, False)
            for broken in ("", "{", "containerEdits: {mounts: [3]}", "containerEdits: {mounts: [{}]}")
        ),
    ],
)
def test_the_toolkits_spec_is_used_if_it_is_whole_and_current(tmp_path, text, has_hook, used):
    lay_out(tmp_path)
    touch(tmp_path, "/etc/cdi/nvidia.yaml", *["/usr/bin/nvidia-cdi-hook"] * has_hook)
    (tmp_path / "etc/cdi/nvidia.yaml").write_text(text)
    spec = spec_for(tmp_path)
    assert ("hooks" in spec["containerEdits"]) == used
    assert ("/usr/lib64/libcuda.so.1" in mounted(spec)) != used
    assert "/dev/nvidia0" not in json.dumps(spec)
