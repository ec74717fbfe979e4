"""Running the models for many calls: the step, its CUDA graphs, capacity and loading."""
