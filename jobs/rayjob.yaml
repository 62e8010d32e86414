# One run on the cluster of infra/raycluster.yaml.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: panscan-captions
spec:
  clusterSelector:
    ray.io/cluster: panscan
  entrypoint: >-
    panscan run input.path=s3://my-bucket/photos output.path=s3://my-bucket/captions
    model.name=google/gemma-3-4b-it prompt.user='Describe this photo.'
    resources.gpus_per_engine=1 resources.engine_actors='[1,8]'
