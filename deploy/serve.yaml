# For `serve deploy deploy/serve.yaml`. Start every node with the variables in deploy/ray.env, and
# the head with LWT_STORE, and LWT_API_KEYS or LWT_API_KEYS_FILE. The application refuses a cluster
# that has no token. See docs/cluster.md.
proxy_location: EveryNode
http_options:
  host: 0.0.0.0
  port: 8000
# Ray's access log would hold what clients wrote.
logging_config:
  enable_access_log: false
applications:
  - name: lwt
    route_prefix: /
    import_path: lwt_server.cluster.deployments:build
    args:
      flags: lwt-nano --replicas 2
