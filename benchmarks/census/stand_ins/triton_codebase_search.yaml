needs: the network in its sandbox, to clone a repository
