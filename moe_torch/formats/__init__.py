"""Quantised weights: one file for each format, and ``Packed``, a stack of matrices in any of them.

Every format is symmetric: a weight is a small value times the scale of the block that it lies in.
``kernels/unpacking.py`` reads the same bytes in Triton.
"""
