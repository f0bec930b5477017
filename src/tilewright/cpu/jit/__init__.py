"""From LLVM IR to machine code in this process, through the caches."""
