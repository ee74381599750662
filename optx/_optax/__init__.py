"""What optx knows about Optax, without importing it: its states, its types and its names."""
