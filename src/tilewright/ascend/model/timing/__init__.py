"""The timing model: record what each block issues, then lay that out on parallel pipes and shared memory."""
