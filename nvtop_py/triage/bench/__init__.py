"""`nvtop-py bench`: control experiments for MPI and for GPU copies."""
