needs: Chrome and the live web
