"""What both optimizers share: parameters and state, as the flat buffers that kernels walk."""
