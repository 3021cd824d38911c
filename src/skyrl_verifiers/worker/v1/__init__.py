"""The worker's side of the Verifiers v1 API: tasksets, harnesses, episodes and traces."""
