# Train on two nodes of 8 GPUs, with a pod on each. It needs the JobSet controller.
# Replace YOUR_IMAGE and YOUR_BUCKET. See docs/launchers.md.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: jaxrl-llm
spec:
  failurePolicy:
    maxRestarts: 20
    restartStrategy: BlockingRecreate # the old pods finish saving before any new one starts
    rules:
      - name: incurable
        action: FailJobSet
        onJobFailureReasons: [PodFailurePolicy]
  replicatedJobs:
    - name: hosts
      replicas: 1
      template:
        spec:
          completionMode: Indexed # gives each pod JOB_COMPLETION_INDEX
          completions: 2 # this, parallelism and JAX_NUM_PROCESSES are the number of nodes
          parallelism: 2
          backoffLimit: 0 # one failed pod fails the Job, and the JobSet then restarts them all
          podFailurePolicy:
            rules:
              - action: Count # an evicted pod leads to a restart, whatever its status
                onPodConditions:
                  - type: DisruptionTarget
                    status: "True"
              - action: FailJob
                onExitCodes:
                  containerName: train
                  operator: NotIn
                  # containerd gives 128 if it cannot start a container, and 255 if it has lost one,
                  # as when the node has restarted.
                  values: [42, 128, 134, 137, 143, 255]
          template:
            spec:
              restartPolicy: Never
              terminationGracePeriodSeconds: 300 # the time to save in
              tolerations:
                - key: nvidia.com/gpu
                  operator: Exists
              containers:
                - name: train
                  image: YOUR_IMAGE
                  args:
                    - jaxrl-llm
                    - train
                    - dcpo
                    - --model=Qwen/Qwen2.5-0.5B-Instruct
                    - --data=s3://YOUR_BUCKET/problems.jsonl
                    - --out=s3://YOUR_BUCKET/runs/first
                    - --prompts=64
                    - --steps=1000
                  env:
                    - name: JOBSET
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.annotations['jobset.sigs.k8s.io/jobset-name']
                    - name: JAX_COORDINATOR_ADDRESS
                      value: $(JOBSET)-hosts-0-0.$(JOBSET)
                    - name: JAX_NUM_PROCESSES
                      value: "2"
                    - name: JAX_COMPILATION_CACHE_DIR
                      value: s3://YOUR_BUCKET/compiled
                  resources:
                    limits:
                      nvidia.com/gpu: 8
                  volumeMounts:
                    - name: shared-memory
                      mountPath: /dev/shm
              volumes:
                - name: shared-memory # NCCL needs more than a container's default
                  emptyDir:
                    medium: Memory
