needs: a container image that holds JAX
replies: ["```python\ndef solve(x):\n    return x\n```", "I do not know."]
