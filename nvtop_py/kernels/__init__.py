"""CUDA kernels: their launch shapes and their time."""
