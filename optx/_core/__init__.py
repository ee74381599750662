"""The everyday step: a transformation, the flow that passes through its links, and rules."""
