needs: the network in its sandbox, to install packages and fetch its tests' library
stops_with: apt-get.*failed in a sandbox
replies: ["```python\ndef solve(x):\n    return x\n```", "I do not know."]
