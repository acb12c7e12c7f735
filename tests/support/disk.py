"""A small disk of its own for one process, in a mount namespace."""

import subprocess

import pytest


def on_a_small_disk(folder, size):
    """The start of a command that runs with a disk of that size at `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    mount = f'mount -t tmpfs -o size={size} tmpfs "$0" && exec "$@"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, str(folder)]
    if subprocess.run([*command, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace, for a disk that can be filled")
    return command
