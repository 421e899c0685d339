"""A sandbox's own certificate, tokens and kubeconfigs."""

import json
import secrets
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from dra_driver.sandbox.state import NODE, NODE_ADDRESS, SERVICE_ADDRESS, Sandbox


def write_credentials(sandbox: Sandbox, host_port: int) -> None:
    folder = sandbox.folder
    _write_certificate(folder)
    admin, kubelet = secrets.token_hex(), secrets.token_hex()
    users = f"{admin},admin,1,system:masters\n{kubelet},system:node:{NODE},2,system:nodes\n"
    (folder / "tokens.csv").write_text(users)
    _write_kubeconfig(sandbox.kubeconfig, host_port, admin)
    _write_kubeconfig(folder / "admin.conf", 443, admin)
    _write_kubeconfig(folder / "kubelet.conf", 443, kubelet)


def _write_certificate(folder: Path) -> None:
    """One key serves the API and signs service-account tokens, and its certificate is its own authority."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "aliquot-sandbox")])
    addresses = [x509.IPAddress(ip_address(one)) for one in ("127.0.0.1", NODE_ADDRESS, SERVICE_ADDRESS)]
    now = datetime.now(UTC)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=365))
        .add_extension(x509.SubjectAlternativeName(addresses), critical=False)
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .add_extension(
            x509.KeyUsage(True, False, False, False, False, True, False, False, False), critical=True
        )
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    )
    (folder / "api.key").write_bytes(private)
    (folder / "api.crt").write_bytes(certificate.public_bytes(pem))


def _write_kubeconfig(path: Path, port: int, token: str) -> None:
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(path.with_name("api.crt"))}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "sandbox", "cluster": cluster}],
        "users": [{"name": "sandbox", "user": {"token": token}}],
        "contexts": [{"name": "sandbox", "context": {"cluster": "sandbox", "user": "sandbox"}}],
        "current-context": "sandbox",
    }
    path.touch(mode=0o600)
    path.write_text(json.dumps(config))
