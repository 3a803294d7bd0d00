"""Running a model without training it: packed layers, generation and chat."""
