"""A small disk of its own for one process, in a mount namespace."""

import subprocess

import pytest


def on_a_small_disk(folder, size, then="true"):
    """The start of a command that runs with a disk of that size at `folder`.

    `then` is a shell command that prepares the disk, which it knows as $0.
    """
    folder.mkdir(parents=True, exist_ok=True)
    unshare = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = f'mount -t tmpfs -o size={size} tmpfs "$0"'
    if subprocess.run([*unshare, mount, folder], capture_output=True).returncode:
        pytest.skip("needs a mount namespace, for a disk that can be filled")
    return [*unshare, f'{mount} && {then} && exec "$@"', str(folder)]
