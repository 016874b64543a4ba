# A RayService with two GPU replicas. It needs the image and the secret in docs/cluster.md.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: lwt
spec:
  serveConfigV2: |
    logging_config:
      enable_access_log: false
    applications:
      - name: lwt
        route_prefix: /
        import_path: lwt_server.cluster.deployments:build
        args:
          flags: lwt-nano --replicas 2 --device gpu
  rayClusterConfig:
    rayVersion: "2.61.0"
    # KubeRay makes the token, gives it to every pod and uses it itself.
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          securityContext: &user
            runAsUser: 1000
            runAsGroup: 1000
            # Add the ids of the nodes' render and video groups.
            supplementalGroups: []
          containers:
            - name: head
              image: &image lwt-server:rocm-cluster
              envFrom: &secrets
                - secretRef:
                    name: lwt
              env: &settings
                - name: RAY_USAGE_STATS_ENABLED
                  value: "0"
                - name: RAY_USAGE_STATS_REPORT_URL
                  value: disabled
                - name: RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS
                  value: "1"
              resources:
                limits: {cpu: "2", memory: 8Gi}
              volumeMounts:
                - {name: api-keys, mountPath: /run/secrets/lwt, readOnly: true}
          # For named owners, set LWT_API_KEYS_FILE to this secret's file. Only the head reads it.
          volumes:
            - name: api-keys
              secret: {secretName: lwt-api-keys, optional: true}
    workerGroupSpecs:
      - groupName: engines
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams:
          # With ROCm from wheels alone, Ray finds no GPU by itself.
          num-gpus: "1"
        template:
          spec:
            securityContext: *user
            terminationGracePeriodSeconds: 60
            containers:
              - name: engine
                image: *image
                envFrom: *secrets
                env: *settings
                resources:
                  limits: {cpu: "4", memory: 16Gi, amd.com/gpu: 1}
