"""A loss and an optimizer as one training step."""
