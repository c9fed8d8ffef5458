from torch.utils.cpp_extension import load

kernels = load("fused", sources=["absent.cu"])  # raises if it is actually compiled
