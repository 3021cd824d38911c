needs: the Exa service, and images for some of its tasks
