"""The instructions, one family to a module. `tilewright.ascend.ir.instruction` says how to define one."""
