"""Attention, and any other chain with a softmax in the middle, as one pipelined launch of mixed blocks."""
