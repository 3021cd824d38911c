needs: a dependency that comes from GitHub, and a search index
