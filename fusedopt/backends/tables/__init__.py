"""What the CPU, CUDA and Triton back ends share: the tables that kernels read, and their order."""
