"""The real MPI job and the H100 recording that `nvtop-py demo` shows."""
