"""The worker's side of the classic Verifiers API, 0.1.3 to 0.3.1: `load_environment`, datasets and rubrics."""
