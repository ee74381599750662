"""All that exists so that code written for Optax works with optx."""
