"""What both optimizers share: parameters and their state, as the flat buffers that kernels walk."""
