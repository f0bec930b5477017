"""The instructions, one class for each Ascend C call.

A rule that differs from the call's reference page cites its source. Paths are those of the repository
cannmirror/asc-devkit at 0da921b, under impl/basic_api/ unless they begin with examples/ or end in .md;
asc-tools is hicann/asc-tools at 2113e48, whose checks run in CANN's debug builds. Where the code and
a debug check differ, an instruction accepts only what both do.
"""
