needs: a clone of a repository, and a proof assistant such as Lean
