"""Where tensors are kept, and when their memory is given back."""
