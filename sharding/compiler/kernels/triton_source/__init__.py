"""The tensor-core kernels. Only the processes that compile them import this package, and with it Triton.

IREE passes a kernel its inputs, then its results, and then 32-bit integers, so the parameters stand in that
order. The last one is the kernel's form, from `tensor_cores/forms.py`.

A test of the form is settled as the kernel is compiled. Triton compiles what follows such a `return` too, so
that stands under `else`; and it is not joined by `and` to a test that is made as the kernel runs.
"""
