"""Templates for NVIDIA GPUs. Each fills in a CUDA skeleton from `kernels/`."""
