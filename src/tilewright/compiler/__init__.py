"""From a request to something that runs: the pipeline, the targets and the plan cache."""
