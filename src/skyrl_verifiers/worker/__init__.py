"""The process in which an environment's code runs, inside the environment's own virtualenv.

Code here may import the standard library, verifiers with its dependencies, and `skyrl_verifiers.errors`. This is the
only package that imports verifiers.
"""
