"""Faster kernels for the CPU: `MODEL.CPU_KERNELS`.

`library` compiles the C++ files in this folder. `operators` gives their kernels gradients, and
`substitution` uses those operators in place of torch's own while a loss is computed. `products`
needs no C++: it sends matrix products to oneDNN. `inference` uses both kinds without gradients.
"""
