"""The MPI on the PATH, and the one that mpi4py loads. Neither is started: that can hang on a login node."""

import os
import re
import shutil
import sys

from nvtop_py.triage.doctor.check import Check
from nvtop_py.triage.doctor.programs import output_of

_VENDORS = (
    ("Open MPI", r"(?:Open MPI|OpenRTE)\)?:? v?(\d[\w.]*)"),
    ("Intel MPI", r"Intel\(R\) MPI Library.*?(\d{4}[\d.]*)"),
    ("MVAPICH", r"MVAPICH\S* Version\s*:\s*(\d[\w.]*)"),
    ("MPICH", r"(?:HYDRA build details:\s*|MPICH )[Vv]ersion\s*:?\s*(\d[\w.]*)"),
)
_MPI4PY = """import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
print(mpi4py.__version__, MPI.Get_library_version().strip("\\0"))"""
_STAGED = "GPU buffers must go through the host, so MPI will not use NVLink"


def _vendor(text: str) -> tuple[str, str] | None:
    found = ((name, re.search(pattern, text)) for name, pattern in _VENDORS)
    return next(((name, version[1]) for name, version in found if version), None)


def mpi_checks(has_gpus: bool) -> list[Check]:
    search = os.pathsep.join([os.environ.get("PATH", ""), os.path.dirname(sys.executable)])
    launcher = shutil.which("mpiexec", path=search) or shutil.which("mpirun", path=search)
    if launcher is None:
        srun = "; srun is, and jobs that it starts can be watched" if shutil.which("srun") else ""
        fix = "Load your site's MPI module, or: pip install mpich"
        return [Check("MPI", "note", f"no mpiexec or mpirun is on the PATH{srun}", fix), _mpi4py(None)]
    launcher = os.path.abspath(launcher)
    printed = output_of([launcher, "--version"])
    vendor = _vendor(printed.text)
    if vendor is None:
        detail = f"{launcher} is of no MPI that is known here: {printed.last_line}"
        return [Check("MPI", "note", detail), _mpi4py(None)]
    if vendor[0] == "MPICH":  # MVAPICH ships MPICH's launcher, which gives MPICH's name and version
        vendor = _vendor(_sibling_tool_output(launcher, "mpichversion")) or vendor
    aware = _cuda_awareness(vendor[0], launcher)
    return [
        Check("MPI", "ok", f"{' '.join(vendor)}, at {launcher}"),
        aware if has_gpus or aware.state == "ok" else Check(aware.name, "note", aware.detail),
        _mpi4py(vendor[0]),
    ]


def _sibling_tool_output(launcher: str, tool: str, *arguments: str) -> str:
    """Runs a tool of the same install. Debian keeps several installs in one folder, under suffixes."""
    paths = (os.path.join(os.path.dirname(path), tool) for path in (os.path.realpath(launcher), launcher))
    path = next(filter(os.path.exists, paths), None)
    return output_of([path, *arguments]).text if path else ""


def _cuda_awareness(vendor: str, launcher: str) -> Check:
    name = "CUDA-aware"
    if vendor == "Intel MPI":
        if os.environ.get("I_MPI_OFFLOAD", "0") != "0":
            return Check(name, "note", "I_MPI_OFFLOAD is set; releases that support NVIDIA's GPUs then are")
        return Check(name, "limited", f"not without I_MPI_OFFLOAD: {_STAGED}", "export I_MPI_OFFLOAD=1")
    if vendor == "Open MPI":
        built = re.search(
            r"mpi_built_with_cuda_support:value:(\w+)",
            _sibling_tool_output(launcher, "ompi_info", "-a", "--parsable"),
        )
        aware, tool = built and built[1] == "true", "ompi_info"
    else:
        built = re.search(r"configure\s*:(.*)", _sibling_tool_output(launcher, "mpichversion"))
        aware, tool = built and re.search(r"--(with|enable)-cuda(?!=no)", built[1]), "mpichversion"
    if not built:
        return Check(name, "note", f"unknown: no {tool} beside the launcher says how it was built")
    if aware:
        return Check(name, "ok", f"yes, says {tool}")
    # MPICH's configure can also find CUDA unasked.
    answer = (
        "no, says ompi_info" if vendor == "Open MPI" else "probably not, as it was not configured --with-cuda"
    )
    return Check(
        name, "limited", f"{answer}: {_STAGED}", "Load a build made with --with-cuda, as in NVIDIA's HPC-X."
    )


def _mpi4py(launcher_vendor: str | None) -> Check:
    printed = output_of([sys.executable, "-c", _MPI4PY])
    if not printed.succeeded:
        absent = "No module named 'mpi4py'" in printed.text
        detail = "not installed" if absent else "it finds no MPI library to load"
        fix = "pip install mpi4py" if absent else "Load your site's MPI module, or: pip install mpich"
        return Check("mpi4py", "note", f"{detail}; only 'bench mpi' and the demo's job need it", fix)
    vendor = _vendor(printed.text)
    detail = (
        f"{printed.text.split()[0]}, on {' '.join(vendor) if vendor else 'an MPI that is not known here'}"
    )
    if vendor and launcher_vendor and (vendor[0] == "Open MPI") != (launcher_vendor == "Open MPI"):
        fix = f"Start 'bench mpi' with the mpiexec of {vendor[0]}."
        return Check("mpi4py", "note", f"{detail}, which the launcher above cannot start", fix)
    return Check("mpi4py", "ok", detail)
