"""How gradients become new weights, as the processes that hold the tensors see it."""
