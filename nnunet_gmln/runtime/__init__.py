"""How a network runs on this machine: precision, form, kernels, compiling, graphs, threads and memory.

A job describes itself as a `Workload`. `choice.choose` ranks the paths that trials have shown to agree with
single precision, and a `Runner` works its way down that list if one of them fails after all.
"""
