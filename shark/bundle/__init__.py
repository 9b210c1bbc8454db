"""Compiled programs to check and time on a device. Running them needs only NumPy and IREE's runtime."""
