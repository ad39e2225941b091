"""The fuzzer's side of PyTorch's DTensor."""
