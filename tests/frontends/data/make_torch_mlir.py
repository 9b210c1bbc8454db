"""Prints torch_mlir_linear.mlir. It needs the torch-mlir package, which the tests do not."""

import torch
from torch_mlir import fx

linear = torch.nn.Linear(16, 8)
linear.weight.data = torch.arange(128.0).reshape(8, 16) / 64 - 1
linear.bias.data.fill_(0.5)
print(fx.export_and_import(torch.nn.Sequential(linear, torch.nn.ReLU()), torch.zeros(3, 16), output_type="torch"))
