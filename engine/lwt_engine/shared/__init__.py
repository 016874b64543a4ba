"""All that the server may import, beside `messages` and `errors`. It imports no torch."""
