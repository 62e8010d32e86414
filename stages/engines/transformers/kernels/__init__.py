"""Matmuls, attention kernels and copies, for a CPU or a GPU. They know nothing of rows."""
