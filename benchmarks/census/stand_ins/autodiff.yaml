needs: a container image that holds JAX
