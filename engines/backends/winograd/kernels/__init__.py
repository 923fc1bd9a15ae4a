"""Generators of LLVM IR. A kernel is specialized for its channel counts; sizes and weights are run-time arguments."""
