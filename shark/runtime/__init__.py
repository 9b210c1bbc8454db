"""Devices, calls and input checks. Nothing here imports the compiler or a framework."""
