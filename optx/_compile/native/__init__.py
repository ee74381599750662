"""The workings of `fused`, which runs each leaf's part of a step as one C++ loop on a CPU.

XLA's CPU compiler makes a loop for each result, so a step reads the same arrays several times. One
loop that writes all of a leaf's results reads them once.

    runner.py    decides whether loops can be used, and puts the calls into the step
    emit.py      writes a leaf's function out as a loop, using the functions in `loop.h`
    build.py     compiles that source, and caches the result
    driver.cc    runs a loop over many leaves, on XLA's threads
    report.py    tells `summary` which leaves run natively
"""
