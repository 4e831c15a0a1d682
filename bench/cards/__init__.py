"""Compiles Trunkline's Triton kernels for GPUs that are not here."""
