"""Makes a batch that is cut into pieces give the gradient and buffers of the whole, or refuses."""
