"""GPU matmuls, through IREE's own codegen with the config's settings attached."""
