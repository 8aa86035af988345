"""Code that runs inside kernels."""
