needs: the network in its sandbox, to clone a repository
stops_with: apt-get.*failed in a sandbox
