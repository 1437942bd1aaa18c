"""PyTorch's side: registration, tracing, gradients, batching and sharding."""
