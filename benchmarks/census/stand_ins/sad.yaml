# It brings its own rows, and B is right on nearly half of them.
replies: ["(B)", "(Z)"]
