"""Holds the fast kernels. Each lies beside a plain form of the same function, which is its oracle."""
