"""The pipeline GPU_TRITON: fused kernels written as Triton source, whose PTX IREE links and launches."""
