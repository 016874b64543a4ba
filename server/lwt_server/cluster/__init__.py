"""Several engines behind one address, on Ray Serve. Nothing outside imports Ray."""
