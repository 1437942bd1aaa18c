"""A traced op in torch: its kernels, gradient, vmap and DTensor rules, and the back end for torch.compile."""
