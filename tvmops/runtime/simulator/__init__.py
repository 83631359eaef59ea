"""`cuda-sim`: runs CUDA kernels on the CPU and reports their faults. It is never timed.

g++ builds a kernel's source with a hook before every access to memory (`prelude.h`, `image.cc`).
A stand-in for libcuda (`driver.cc`) loads that image, and runs each CUDA thread as a fiber.
"""

from tvmops.runtime.simulator.building import compile_kernels, driver_path

__all__ = ["compile_kernels", "driver_path"]
