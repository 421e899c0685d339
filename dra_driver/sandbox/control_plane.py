"""The command lines of etcd, the API server, the scheduler and the controller manager."""

from pathlib import Path

from dra_driver.sandbox.programs import Programs
from dra_driver.sandbox.state import NODE_ADDRESS, SERVICE_ADDRESS

# High enough that a benchmark measures the allocator, not a client's rate limit.
_RATE_LIMITS = {"kube-api-qps": 2000, "kube-api-burst": 4000}


def control_plane(folder: Path, programs: Programs, gates: str) -> dict[str, list[str]]:
    certificate, key = folder / "api.crt", folder / "api.key"
    client = {"kubeconfig": folder / "admin.conf", "leader-elect": "false", "secure-port": 0, **_RATE_LIMITS}
    flags: dict[str, dict[str, object]] = {
        "etcd": {"data-dir": "/run/etcd", "logger": "zap", "log-level": "warn"},  # in memory: it is throwaway
        "kube-apiserver": {
            "etcd-servers": "http://127.0.0.1:2379",
            "advertise-address": NODE_ADDRESS,
            "secure-port": 443,
            "service-cluster-ip-range": f"{SERVICE_ADDRESS}/16",
            "tls-cert-file": certificate,
            "tls-private-key-file": key,
            "token-auth-file": folder / "tokens.csv",
            "authorization-mode": "Node,RBAC",
            "service-account-issuer": "https://kubernetes.default.svc",
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
            "allow-privileged": "true",
            "enable-aggregator-routing": "true",
            "kubelet-preferred-address-types": "InternalIP",
            # Nothing would take the not-ready taint off, since the node lifecycle controller is off.
            "disable-admission-plugins": "TaintNodesByCondition",
            "runtime-config": f"resource.k8s.io/v1alpha3={str('DRADeviceTaints=true' in gates).lower()}",
        },
        "kube-scheduler": client,
        "kube-controller-manager": {
            **client,
            "controllers": "*,-node-lifecycle-controller",  # it would evict from nodes that have no kubelet
            "root-ca-file": certificate,
            "service-account-private-key-file": key,
            "flex-volume-plugin-dir": folder / "volume-plugins",
        },
    }
    return {
        name: command_line(
            programs.path(name), options | ({"feature-gates": gates} if name != "etcd" else {})
        )
        for name, options in flags.items()
    }


def command_line(program: Path, options: dict[str, object]) -> list[str]:
    return [str(program), *(f"--{name}={value}" for name, value in options.items() if value != "")]
