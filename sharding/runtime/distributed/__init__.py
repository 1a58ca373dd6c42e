"""One device in each of torchrun's processes."""
