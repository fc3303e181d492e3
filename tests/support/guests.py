"""Emulated machines with Debian's kernels and no network, for what this machine's kernel cannot show.

A guest sees this machine's files read-only, under a layer in memory that takes its writes.
"""

import lzma
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.paths import BUILD, ROOT, VENV
from tests.support.requirements import require_programs, require_root

SYSTEMS = BUILD / "systems"
ADA = 4100
_MACHINES = {
    "x86_64": ("ttyS0", "-M", "q35", "-cpu", "max"),
    # The implementation's own kind of pointer authentication is many times faster to emulate.
    "aarch64": ("ttyAMA0", "-M", "virt", "-cpu", "max,pauth-impdef=on,sve=off,sme=off"),
}
# Told that its counter runs at 9 GHz, an x86-64 guest's clock goes at about a third of the real speed. That
# makes up for some of the emulation, which would otherwise trip the monitor's timeouts.
_SLOW_CLOCK = "tsc_early_khz=9000000 tsc=reliable clocksource=tsc"
# In the order in which they load. A kernel has some of them built in.
_MODULES = (
    "virtio_ring", "virtio", "virtio_pci_legacy_dev", "virtio_pci_modern_dev", "virtio_pci", "netfs",
    "fscache", "9pnet", "9pnet_virtio", "9p", "overlay",
)  # fmt: skip
# It runs the script whose number it reads from the console, and answers with that script's status.
_INIT = """#!/busybox sh
set -e; export PATH=/bin
/busybox mkdir -p /bin /host /memory /root; /busybox --install /bin
for module in /modules/*; do insmod $module; done
mount -t 9p -o trans=virtio,msize=512000,cache=loose,ro files /host
mount -t tmpfs none /memory; mkdir /memory/upper /memory/work
mount -t overlay -o lowerdir=/host{root},upperdir=/memory/upper,workdir=/memory/work none /root
cd /root; mkdir -p proc sys dev exchange tmp; chmod 1777 tmp
mount -t proc none proc; mount -t sysfs none sys; mount -t devtmpfs none dev
mkdir dev/shm dev/pts; mount -t tmpfs none dev/shm; mount -t devpts none dev/pts; ln -s /proc/self/fd dev/fd
mount -t 9p -o trans=virtio scripts exchange
ifconfig lo up; hostname guest; echo 127.0.0.1 localhost guest > etc/hosts
echo ada:x:{uid}:{uid}::/tmp:/bin/sh >> etc/passwd
set +e; stty -echo; echo status 0
while read number; do
    chroot . /bin/sh /exchange/$number.sh <dev/null >exchange/$number.out 2>&1
    echo status $?
done
"""


def install_wheel(machine, *flags):
    """Installs that machine's wheel of `make dist` with uv, which is given `flags`."""
    (wheel,) = ROOT.glob(f"dist/*manylinux*{machine}.whl")
    install = ["pip", "install", "--quiet", "--compile-bytecode", "--link-mode=copy"]
    subprocess.run([VENV / "bin/uv", *install, "--reinstall-package=nvtop-py", *flags, wheel], check=True)


class Guest:
    """Use it in a `with`. `root` is the folder of this machine that becomes its root."""

    def __init__(self, machine, root, path):
        require_root()
        require_programs(f"qemu-system-{machine}", "cpio")
        system = SYSTEMS / machine
        if not (system / ".made").exists():
            pytest.skip("needs the guests' images: make test-systems")
        self._path, self._scripts = path, 0
        self.exchange = Path(tempfile.mkdtemp(prefix="nvtop-py-guest-"))  # it is /exchange in the guest
        self.exchange.chmod(0o755)
        console, *flags = _MACHINES[machine]
        shared = "local,security_model=none,multidevs=remap,mount_tag"
        self._qemu = subprocess.Popen(
            [
                f"qemu-system-{machine}", *flags, "-accel", "tcg", "-smp", "2", "-m", "3G", "-nic", "none",
                "-display", "none", "-monitor", "none", "-serial", "stdio", "-no-reboot",
                "-kernel", next(system.glob("boot/vmlinuz-*")), "-initrd", self._initramfs(system, root),
                "-append", f"console={console} quiet loglevel=1 panic=-1 mitigations=off {_SLOW_CLOCK}",
                "-virtfs", f"{shared}=files,path=/,readonly=on",
                "-virtfs", f"{shared}=scripts,path={self.exchange}",
            ],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, errors="replace",
        )  # fmt: skip
        self._status()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._qemu.kill()
        self._qemu.communicate()
        shutil.rmtree(self.exchange)

    def _initramfs(self, system, root):
        folder = self.exchange / "initramfs"
        (folder / "modules").mkdir(parents=True)
        shutil.copy(next(system.glob("**/bin/busybox")), folder)
        found = {path.name.partition(".")[0]: path for path in system.glob("**/modules/**/*.ko*")}
        for order, name in enumerate(_MODULES):
            if path := found.get(name):
                data = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
                (folder / f"modules/{order:02}.ko").write_bytes(data)
        (folder / "init").write_text(_INIT.format(root=root, uid=ADA))
        (folder / "init").chmod(0o755)
        subprocess.run("find . | cpio --quiet -o -H newc > ../initrd", shell=True, cwd=folder, check=True)
        return self.exchange / "initrd"

    def _status(self):
        console = []
        for line in self._qemu.stdout:
            if line.startswith("status "):
                return int(line.split()[1])
            console.append(line)
        raise AssertionError(f"the guest has stopped:\n{''.join(console)}")

    def run(self, script, user="ada"):
        """Runs a shell script in a new folder, and gives all that it printed. It must succeed."""
        self._scripts += 1
        inner = f"set -e; mkdir /tmp/work{self._scripts}; cd /tmp/work{self._scripts}\n{script}"
        log_in = f"chroot --userspec={ADA}:{ADA} /" if user == "ada" else ""
        (self.exchange / f"{self._scripts}.sh").write_text(
            f"export PATH={self._path}:/usr/sbin:/usr/bin HOME=/tmp LANG=C.UTF-8\n"
            f"exec {log_in} sh -c {shlex.quote(inner)}"
        )
        print(self._scripts, file=self._qemu.stdin, flush=True)
        status, output = self._status(), (self.exchange / f"{self._scripts}.out").read_text()
        print(output)
        assert status == 0
        return output
