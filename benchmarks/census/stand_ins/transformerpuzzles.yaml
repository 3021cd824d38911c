needs: the network in its sandbox, to install packages
replies: ["```python\ndef solve(x):\n    return x\n```", "I do not know."]
