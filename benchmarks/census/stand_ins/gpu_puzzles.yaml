sandbox_packages: [numba, numpy]
replies: ["```python\nout[local_i] = a[local_i] + 10\n```", "```python\nout[0] = 0\n```"]
