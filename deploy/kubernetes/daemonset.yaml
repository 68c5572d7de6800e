# Build the Dockerfile, push the image, and put its name on both `image` lines.
# The namespace must allow host namespaces and hostPath: pod-security level "privileged".
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpumond
  labels:
    app.kubernetes.io/name: gpumond
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: gpumond
  template:
    metadata:
      labels:
        app.kubernetes.io/name: gpumond
    spec:
      # The labels and the runtime class are those of NVIDIA's GPU Operator.
      nodeSelector:
        nvidia.com/gpu.present: "true"
        # Add this if your nodes have the label, as from Operator 26.7: it waits only for pods that
        # have it here. A node without the label then gets no pod.
        # nvidia.com/gpu.deploy.client: "true"
      # An open NVML session blocks a driver upgrade and a MIG change. For those, the Operator
      # changes these labels, which takes the pod off the node until it changes them back.
      # A node without them matches.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - key: nvidia.com/gpu.deploy.client # from 26.7 on
                    operator: NotIn
                    values: [paused-for-driver-upgrade, paused-for-mig-change, "false"]
                  - key: nvidia.com/gpu.deploy.device-plugin # before that, we go when it goes
                    operator: NotIn
                    values: [paused-for-driver-upgrade, paused-for-mig-change]
      runtimeClassName: nvidia # leave it out in the Operator's NRI mode, which has none
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      hostPID: true # to see which pod a process belongs to
      hostNetwork: true # for the node's name, by which logs are joined and old ones deleted
      dnsPolicy: ClusterFirstWithHostNet
      automountServiceAccountToken: false
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      volumes:
        - name: logs
          hostPath: {path: /var/lib/gpumond, type: DirectoryOrCreate}
      initContainers:
        - name: own-logs # the kubelet makes the directory as root
          image: registry.example.com/gpumond:latest
          command: [chown, "10001:10001", /logs]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: logs, mountPath: /logs}
      containers:
        - name: gpumond
          image: registry.example.com/gpumond:latest
          args: [start, --wait, --prometheus=0.0.0.0:9400, --keep=30d, --max-size=5GB]
          env:
            # Asking for nvidia.com/gpu instead would take the GPUs away from the jobs.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - name: GPUMOND_WEBHOOK
              valueFrom:
                secretKeyRef: {name: gpumond, key: webhook, optional: true}
          ports:
            - {name: metrics, containerPort: 9400}
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            initialDelaySeconds: 30
            periodSeconds: 20
            timeoutSeconds: 5
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 512Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: logs, mountPath: /logs}
