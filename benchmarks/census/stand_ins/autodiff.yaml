needs: a container image that holds JAX
stops_with: need the image
replies: ["```python\ndef solve(x):\n    return x\n```", "I do not know."]
