import subprocess
from pathlib import Path

from tests.support.processes import program


def self_signed(name="server", kind="ec"):
    """The paths of a new certificate for this machine, and of its key."""
    cert, key = Path(f"{name}.crt").resolve(), Path(f"{name}.key").resolve()
    algorithm = ["ec", "-pkeyopt", "ec_paramgen_curve:P-256"] if kind == "ec" else ["rsa:2048"]
    request = ["req", "-x509", "-newkey", *algorithm, "-nodes"]
    names = ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1,DNS:localhost"]
    files = ["-out", cert, "-keyout", key]
    subprocess.run([program("openssl"), *request, *names, *files], check=True, capture_output=True)
    return cert, key
