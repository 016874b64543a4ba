"""Several engines behind one address, on Ray Serve. Nothing outside imports Ray."""

# Our code never blocks its event loop, so Serve need not pass each message between two.
ONE_THREAD = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
}
