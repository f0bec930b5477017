"""The instructions, one family to a module. `tilewright.ascend.instruction` says how to define one."""
