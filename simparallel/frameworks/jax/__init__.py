"""The fuzzer's side of JAX."""
