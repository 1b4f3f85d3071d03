"""Compiling a graph to one C++ function.

A small network's meta-gradient is hundreds of operations that each take less time than a call into PyTorch. Inductor
still makes such a call for each matrix product, and takes a minute to compile. A conv net's is a few
native kernels among such operations, and its threads would wait for Python's lock between them.
"""
