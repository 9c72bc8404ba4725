"""Turns a Python function into machine code for this CPU, through LLVM, which comes as a wheel.

A kernel runs once, on symbols, and what it does to them is recorded. So Python's own `if` and `for` act while it is
compiled, and `when` and `loop` act while it runs. Vectors have any width, and LLVM fits them to the CPU's registers.
"""
