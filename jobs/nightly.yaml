# Processes the new and changed rows every night. `panscan submit` waits for its job, so Forbid prevents overlap.
# If the pod dies while the job continues, the output's lock still refuses the next run.
apiVersion: v1
kind: ConfigMap
metadata:
  name: panscan-nightly
data:
  job.yaml: |
    input: {path: s3://my-bucket/photos}
    prompt: {user: Describe this photo.}
    model: {name: google/gemma-3-4b-it}
    output: {path: s3://my-bucket/captions}
    resources: {gpus_per_engine: 1, engine_actors: [1, 8]}
    retry: retryable
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: panscan-nightly
spec:
  schedule: "0 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 3600
  jobTemplate:
    spec:
      backoffLimit: 2
      podFailurePolicy:
        rules:
          - action: FailJob  # status 2, such as a bad config or input, is not retried
            onExitCodes: {operator: In, values: [2]}
      template:
        spec:
          restartPolicy: Never
          initContainers:
            - name: await-head  # for about ten minutes, in case KubeRay is replacing it
              image: panscan:0.2.0
              command: [wget, --output-document=-, --tries=60, --timeout=10, --retry-connrefused, --retry-on-host-error,
                        --retry-on-http-error=503, "http://panscan-head-svc:8265/api/gcs_healthz"]
              resources:
                limits: {cpu: 1, memory: 1Gi}
          containers:
            - name: submit
              image: panscan:0.2.0
              command: [panscan, submit, /config/job.yaml, --address, "http://panscan-head-svc:8265"]
              env:
                - {name: RAY_AUTH_MODE, value: token}
                - name: RAY_AUTH_TOKEN
                  valueFrom:
                    secretKeyRef: {name: panscan, key: auth_token}
              resources:  # with none, this pod is the first that a full node evicts
                limits: {cpu: 1, memory: 1Gi}
              volumeMounts:
                - {name: config, mountPath: /config}
          volumes:
            - name: config
              configMap: {name: panscan-nightly}
