needs: a dependency that comes from a Git repository on Hugging Face
