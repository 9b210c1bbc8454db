"""CPU kernels, written in MLIR's vector dialect for any instruction set."""
