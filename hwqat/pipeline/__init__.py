"""The stages that make a model. `job.make_model` has their order."""
