"""The models, problems and optimizer set-ups that the benchmarks in the folder above import."""
