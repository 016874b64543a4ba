"""HTTP: who may call, the routes, and how replies go out."""
