"""A GPU's products with quantized weights, for dense layers and for experts."""
