"""This machine's threads and memory, shared by kernels, the bus and the runtime."""
