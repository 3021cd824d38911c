needs: an Android emulator, images, and a dependency that comes from GitHub
