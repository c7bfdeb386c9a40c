# For an existing Ray cluster with Saltern installed on every node: serve deploy cluster/serve.yaml
http_options:
  host: 0.0.0.0
  port: 8000

applications:
  - name: saltern
    import_path: cluster.app:build
    route_prefix: /
    # Any setting of docs/configuration.md. A change here restarts every replica.
    args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
    # A change here keeps the replicas that are running, and their caches.
    deployments:
      - name: Replica
        num_replicas: 1
      - name: Ingress
        num_replicas: 1
