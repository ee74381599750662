"""`fused`: each leaf's function of a traced step, as one C++ loop on a CPU.

`emit.py` writes a function out as the body of a loop, `build.py` compiles and caches it, and
`driver.cc` runs it over many leaves on XLA's threads. `runner.py` puts those calls in a step, and
`primitive.py` decides, when the step is lowered, whether they can serve.
"""
