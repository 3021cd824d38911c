needs: Docker and a container image of Lean 4
