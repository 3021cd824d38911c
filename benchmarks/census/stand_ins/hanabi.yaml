needs: a commit of Verifiers that comes from GitHub
