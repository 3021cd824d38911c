needs: a dependency that comes from GitHub
