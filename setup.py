"""Builds the probes. They are plain C libraries, not Python modules, and an install succeeds without them."""

from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

SOURCES = Path("collectors/probes")
# probes.mk reads the same two files.
COMPILE_FLAGS = (SOURCES / "compile.flags").read_text().split()
LINK_FLAGS = (SOURCES / "link.flags").read_text().split()


class BuildProbes(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        """Without Python's version in it: other nodes and containers are given this name."""
        return str(Path(*fullname.split(".")).with_suffix(".so"))

    def get_libraries(self, ext: Extension) -> list[str]:
        return []

    def build_extensions(self) -> None:
        # Python's own link line can hold a run path into its installation, which a job must not search.
        self.compiler.linker_so = [self.compiler.compiler_so[0], "-shared"]
        super().build_extensions()


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        """The probes tie a wheel to a kind of machine, but to no version of Python."""
        return "py3", "none", super().get_tag()[2]


def probe(kind: str) -> Extension:
    return Extension(
        f"nvtop_py.collectors.probes.libnvtop_py_{kind}",
        sources=[str(path) for path in sorted([*SOURCES.glob(f"{kind}/*.c"), *SOURCES.glob("shared/*.c")])],
        depends=[str(path) for path in SOURCES.glob("*/*.h")],
        extra_compile_args=COMPILE_FLAGS,
        extra_link_args=LINK_FLAGS,
        optional=True,
    )


setup(
    ext_modules=[probe("mpi"), probe("cuda"), probe("nccl")],
    cmdclass={"build_ext": BuildProbes, "bdist_wheel": AnyPythonWheel},
)
