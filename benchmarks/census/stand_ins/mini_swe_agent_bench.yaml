needs: Docker and SWE-bench's container images
