needs: the Modal service
replies: ["```python\ndef solve(x):\n    return x\n```", "I do not know."]
