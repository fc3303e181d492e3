"""Keys and settings for a real sshd and its client, apart from those of the user and the system."""

import shlex
import subprocess

from tests.support.requirements import program


def make_keys(folder):
    for name in ("host", "user", "stranger"):
        subprocess.run(
            [program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True
        )
    (folder / "known_hosts").write_text("lab " + (folder / "host.pub").read_text())


def server_settings(folder):
    return f"""
HostKey {folder}/host
AuthorizedKeysFile {folder}/user.pub
PidFile none
StrictModes no
UsePAM no
UseDNS no
PermitRootLogin yes
PermitUserRC no
PasswordAuthentication no
KbdInteractiveAuthentication no
"""


def client_settings(folder):
    """Goes last, since ssh takes the first value that it finds."""
    return f"""
Host * !wrong-key
  IdentityFile {folder}/user
Host *
  IdentitiesOnly yes
  IdentityAgent none
  HostKeyAlias lab
  UserKnownHostsFile {folder}/known_hosts
  GlobalKnownHostsFile /dev/null
"""


def write_command(path, words):
    """A script that stands for a command with some words put before its own."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, words))} "$@"\n')
    path.chmod(0o755)
