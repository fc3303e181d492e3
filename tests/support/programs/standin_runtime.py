"""Stands in for docker, apptainer and enroot, by the name that it is called by.

It knows their flags for mounts and variables, and runs the command in real mount and PID namespaces with a
/dev/shm of their own and the folder $STANDIN_HIDES hidden. $STANDIN_IMAGE is the image's variables, as JSON.
"""

import argparse
import json
import os
import subprocess
import sys

runtime = os.path.basename(sys.argv[0])
image = json.loads(os.environ.get("STANDIN_IMAGE", "[]"))
if sys.argv[1:3] == ["image", "inspect"]:
    print(json.dumps([{"Config": {"Env": image}}]))
    sys.exit(sys.argv[-1] != "some/image")
if "STANDIN_INSIDE" not in os.environ:
    spaces = ["--user", "--map-root-user", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    os.execvpe(
        "unshare", ["unshare", *spaces, sys.executable, *sys.argv], {**os.environ, "STANDIN_INSIDE": "1"}
    )

verb, *mount_flags = {
    "docker": ("run", "-v", "--volume"),
    "apptainer": ("exec", "-B", "--bind"),
    "enroot": ("start", "-m", "--mount"),
}[runtime]
parser = argparse.ArgumentParser()
parser.add_argument(*mount_flags, dest="mounts", action="append", default=[])
parser.add_argument("-e", "--env", action="append", default=[])
parser.add_argument("--env-file")
parser.add_argument("--gpus")
parser.add_argument("--rm", action="store_true")
parser.add_argument("image", choices=["some/image"])
parser.add_argument("command", nargs=argparse.REMAINDER)
assert sys.argv[1] == verb
args = parser.parse_args(sys.argv[2:])

tools = {"PATH": os.defpath}
mounts = [(os.open(mount.split(":")[0], os.O_PATH), mount.split(":")[1]) for mount in args.mounts]
for hidden in ("/dev/shm", os.environ["STANDIN_HIDES"]):
    subprocess.run(["mount", "-t", "tmpfs", "none", hidden], env=tools, check=True)
for source, target in mounts:
    if not os.path.isdir(target):
        sys.exit(f"the stand-in makes no mount points, and {target} is missing")
    bind = ["mount", "--no-canonicalize", "--bind", f"/proc/self/fd/{source}", target]
    subprocess.run(bind, pass_fds=[source], env=tools, check=True)
from_file = []
if args.env_file:
    with open(args.env_file) as file:
        from_file = file.read().split()
settings = dict(setting.split("=", 1) for setting in (*image, *from_file, *args.env))
os.execvpe(args.command[0], args.command, {**(os.environ if runtime == "apptainer" else tools), **settings})
