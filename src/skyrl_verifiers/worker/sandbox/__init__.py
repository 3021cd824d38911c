"""Give an environment local sandboxes. `environments.sandbox` makes them, and describes the messages."""
