needs: a container, and the network in it to clone a repository
stops_with: need the image
