"""State: what a fused function reaches through its arguments, `self`, closures and globals.

The function is traced in a *mirror* of the program. Each thing that it reaches is replaced by an image, the
first time that it does: an array by a tracer, a function by one with mirrored globals, an object by an
instance of a mirrored class. Each read goes on the tape with a guard, and each write stays in the image until
it is put on a second tape. No real object is touched, so other threads see nothing of a trace.
"""
