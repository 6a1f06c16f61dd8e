"""What runs a compiled call: guards, exits, gradients, linked launches and CUDA graphs."""
