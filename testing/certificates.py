"""Folders for --cluster-tls, made with the commands that docs/guides/security.md gives."""

import shutil
import subprocess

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
