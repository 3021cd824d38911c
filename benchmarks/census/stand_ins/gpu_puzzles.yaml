sandbox_packages: [numba, numpy]
replies:
  - |-
    ```python
    def map_test():
        def call(out, a):
            out[cuda.threadIdx.x] = a[cuda.threadIdx.x] + 10
        return call
    ```
  - "I do not know."
