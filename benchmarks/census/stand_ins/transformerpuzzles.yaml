needs: the network in its sandbox, to install packages
