"""Running on a real chip: CANN's compiler builds the kernels, and torch_npu lends its memory and streams."""
