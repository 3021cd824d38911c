needs: the network in its sandbox, to install packages and fetch its tests' library
replies: ["```python\ndef solve(x):\n    return x\n```", "I do not know."]
