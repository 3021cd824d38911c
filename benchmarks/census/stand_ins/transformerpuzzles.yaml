needs: the network in its sandbox, to install packages
stops_with: apt-get.*failed in a sandbox
replies: ["```python\ndef solve(x):\n    return x\n```", "I do not know."]
