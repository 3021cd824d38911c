needs: images
