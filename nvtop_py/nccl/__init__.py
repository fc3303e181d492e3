"""NCCL's calls, groups and transports."""
