"""An emulator of the PTX that Triton writes for sm_80 and sm_90a, after NVIDIA's manual of the ISA.

A register is a NumPy array with an element for each thread, so one instruction runs for many blocks
at once. Every access to memory is checked for bounds, alignment and races between warps or blocks.
An asynchronous copy or product finishes as it is issued, so a missing wait goes unnoticed.

`parser` reads the text, `kernel` schedules the threads, and `threads` and `memory` hold their
state. `instructions/` gives each opcode its meaning.
"""
