"""Gaudi's fused kernels, from their documented contracts and written out as formulas.

Each is one op of `torch.ops.hpu`, so it is one node of a graph, replays and compiles, and autocast passes it by.
"""
