"""Reading the NVLinks of one GPU through NVML."""
