needs: a clone of a repository, which holds its tasks
