"""The CPU back end: plan, build vector code, compile it with LLVM, cache it, run it on threads."""
