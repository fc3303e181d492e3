"""A terminal live monitor for GPU and MPI jobs.

The stable interfaces are the `nvtop-py` command, its JSON, its recordings, and the names in `__all__`,
which docs/python.md describes. Modules are internal.
"""

__version__ = "0.1.0"
__all__ = [
    "Measurement",
    "Report",
    "Status",
    "Tick",
    "UserError",
    "__version__",
    "mark",
    "measure",
    "replay",
    "report",
    "status",
    "to_builtins",
    "watch",
]

# Every rank under `wrap` imports this file, so it imports nothing, not even `typing`, until it is asked.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from nvtop_py.api import Measurement, Report, measure, replay, report, status, to_builtins, watch
    from nvtop_py.core.errors import UserError
    from nvtop_py.core.marks import mark
    from nvtop_py.reports.status_json import Status, Tick
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'nvtop_py' has no attribute '{name}'")
        if name == "mark":  # without the imports of the rest
            from nvtop_py.core.marks import mark

            globals()["mark"] = mark
            return mark
        import nvtop_py.api

        return getattr(nvtop_py.api, name)

    def __dir__() -> list[str]:
        return list(__all__)
