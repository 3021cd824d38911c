needs: a clone of a repository, and a proof assistant such as Lean
stops_with: cannot reach github.com
