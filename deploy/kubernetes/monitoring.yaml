# Scrapes every gateway pod, and scales the workers by the requests that run or wait.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: trunkline
spec:
  selector:
    matchLabels: {app: trunkline, tier: gateway}
  podMetricsEndpoints:
    - port: http
      interval: 15s
      authorization:
        credentials: {name: trunkline-api, key: metrics}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: trunkline-workers
spec:
  scaleTargetRef: {name: trunkline-workers}
  minReplicaCount: 2
  maxReplicaCount: 8
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        # Those that wait in a gateway count too, so an outage does not look like a lull.
        query: sum(trunkline_running_requests + trunkline_queued_requests)
        threshold: "64"  # for each worker; `trunkline bench` shows the latency that a load costs
