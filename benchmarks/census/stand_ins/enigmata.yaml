needs: a clone of a repository, which holds its generators and verifiers
stops_with: cannot reach github.com
