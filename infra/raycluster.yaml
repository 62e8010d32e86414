# A head that runs only drivers, a CPU group, and a GPU group that scales up from zero.
# Push the image and put its name here. The secret holds HF_TOKEN and the AWS_* variables:
#   kubectl create secret generic panscan-credentials --from-env-file=credentials.env
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: panscan
spec:
  rayVersion: 2.61.0
  authOptions:
    mode: token  # KubeRay keeps the token in a secret with the cluster's name
  enableInTreeAutoscaling: true
  autoscalerOptions:
    # Ray's default, which needs a dead pod replaced rather than restarted. KubeRay does that only if it is named.
    version: v2
    idleTimeoutSeconds: 300
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"
    template:
      spec:
        containers:
          - name: head
            image: panscan:0.2.0
            envFrom:
              - secretRef: {name: panscan-credentials}
            resources:
              requests: {cpu: 4, memory: 16Gi}
              limits: {cpu: 4, memory: 16Gi}
  workerGroupSpecs:
    - groupName: cpu
      replicas: 1
      minReplicas: 1
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: worker
              image: panscan:0.2.0
              envFrom:
                - secretRef: {name: panscan-credentials}
              resources:
                requests: {cpu: 16, memory: 48Gi}
                limits: {cpu: 16, memory: 48Gi}
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: worker
              image: panscan:0.2.0
              envFrom:
                - secretRef: {name: panscan-credentials}
              resources:
                requests: {cpu: 8, memory: 64Gi, nvidia.com/gpu: 1}
                limits: {cpu: 8, memory: 64Gi, nvidia.com/gpu: 1}
