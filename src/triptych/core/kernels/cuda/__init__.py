"""Calls other libraries' GPU kernels, each only after it has matched the plain form on that card."""
