"""The backend on Triton kernels, for NVIDIA and AMD cards."""
