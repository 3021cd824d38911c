needs: the Modal service
stops_with: modal token
replies: ["```python\ndef solve(x):\n    return x\n```", "I do not know."]
