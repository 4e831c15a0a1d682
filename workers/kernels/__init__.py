"""The fused operators, in plain torch and for CUDA."""
