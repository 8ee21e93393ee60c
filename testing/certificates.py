"""Folders for --cluster-tls, made as docs/guides/security.md says, or as cert-manager and the kubelet do."""

import shutil
import subprocess
import time

_NEW_KEY = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-days", "365")


def _openssl(folder, *arguments):
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(
        ["openssl", "req", "-x509", *_NEW_KEY, *arguments], cwd=folder, check=True, capture_output=True
    )


def make_authority(folder):
    _openssl(
        folder, "-subj", "/CN=kvrelay CA", "-addext", "keyUsage=critical,keyCertSign",
        "-keyout", "ca.key", "-out", "ca.crt",
    )  # fmt: skip
    return folder


def issue(authority, folder, *, name="kvrelay", usage="serverAuth,clientAuth"):
    _openssl(
        folder, "-subj", f"/CN={name}", "-CA", authority / "ca.crt", "-CAkey", authority / "ca.key",
        "-addext", f"subjectAltName=DNS:{name}", "-addext", f"extendedKeyUsage={usage}",
        "-addext", "basicConstraints=CA:FALSE", "-keyout", "tls.key", "-out", "tls.crt",
    )  # fmt: skip
    shutil.copy(authority / "ca.crt", folder)
    return folder


_CA_CONFIG = """
[ca]
default_ca = own
[own]
database = index
new_certs_dir = .
rand_serial = yes
unique_subject = no
default_md = sha256
default_days = 90
policy = any
[any]
commonName = optional
[authority]
keyUsage = critical,digitalSignature,keyEncipherment,keyCertSign
basicConstraints = critical,CA:TRUE
[leaf]
keyUsage = critical,digitalSignature,keyEncipherment
basicConstraints = critical,CA:FALSE
subjectAltName = critical,DNS:kvrelay
"""
_KEYS = {
    "RSA": ("genrsa", "-traditional", "2048"),
    "ECDSA": ("ecparam", "-genkey", "-noout", "-name", "P-256"),
}


def issue_as_cert_manager(authority, *, algorithm="RSA", kind="leaf", starts_in_s=0):
    """A key and certificate in cert-manager's default form: PKCS #1 or SEC 1, no subject, no backdating."""

    def openssl(*arguments, given=None):
        run = subprocess.run(
            ["openssl", *arguments], cwd=authority, input=given, check=True, capture_output=True
        )
        return run.stdout

    (authority / "index").touch()
    (authority / "config").write_text(_CA_CONFIG)
    (authority / "new.key").write_bytes(key := openssl(*_KEYS[algorithm]))
    openssl(
        "req", "-new", "-key", "new.key", "-subj", "/" if kind == "leaf" else "/CN=issuer", "-out", "new.csr"
    )
    start = time.strftime("%y%m%d%H%M%SZ", time.gmtime(time.time() + starts_in_s))
    return key, openssl(
        "ca", "-batch", "-notext", "-config", "config", "-cert", "ca.crt", "-keyfile", "ca.key",
        "-extensions", kind, "-startdate", start, "-in", "new.csr",
    )  # fmt: skip


def mount_secret(folder, authority, key, chain):
    """Writes or renews the files as the kubelet does: they are links through `..data`, which it swaps."""
    (data := folder / f"..{time.time_ns()}").mkdir(parents=True)
    for name, content in {"ca.crt": authority, "tls.key": key, "tls.crt": chain}.items():
        (data / name).write_bytes(content)
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    earlier = (folder / "..data").resolve()
    (folder / "..data_tmp").symlink_to(data.name)
    (folder / "..data_tmp").replace(folder / "..data")
    if earlier.name != "..data":
        shutil.rmtree(earlier)
    return folder
