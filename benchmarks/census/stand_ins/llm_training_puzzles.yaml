needs: the network in its sandbox, to install packages and fetch its tests' library
