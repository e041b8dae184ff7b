{{- $name := include "headroom.name" . }}
{{- range $poolName, $pool := include "headroom.pools" . | fromYaml }}
{{- $labels := include "headroom.labels" (list $ (printf "pool-%s" $poolName)) }}
{{- /* NVIDIA's GPU Operator gives no devices to a pod that has a user namespace of its own. */}}
{{- $userNamespace := and $pool.sandbox (empty $pool.devices) }}
{{- $hostProc := and $pool.sandbox (not $userNamespace) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-{{ $poolName }}
  labels: {{- $labels | nindent 4 }}
spec:
  {{- if not $pool.maxReplicas }}
  replicas: {{ $pool.replicas }}
  {{- end }}
  # A rollout stops an old worker first, since a node may have no room or devices for a second one.
  strategy:
    rollingUpdate: { maxSurge: 0, maxUnavailable: 25% }
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add $pool.drainSeconds 15 }}
      imagePullSecrets: {{- toYaml $.Values.imagePullSecrets | nindent 8 }}
      nodeSelector: {{- toYaml $pool.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml $pool.tolerations | nindent 8 }}
      {{- with $pool.runtimeClassName }}
      runtimeClassName: {{ . | quote }}
      {{- end }}
      hostUsers: {{ not $userNamespace }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
      containers:
        - name: worker
          image: {{ $pool.image | quote }}
          # The image's entry point is `headroom worker`, or `headroom-worker`.
          args:
            - --server={{ include "headroom.url" $ }}
            - --token-file=/token/token
            - --pool={{ $poolName }}
            - --slots={{ $pool.cores }}
            - --work-dir=/work/headroom
            - --cache-size={{ div (mul $pool.diskGibibytes 1024) 2 }}MiB
            - --drain-timeout={{ $pool.drainSeconds }}s
            - --sandbox={{ ternary "auto" "none" $pool.sandbox }}
            - --ready-file=/work/ready
            - --log-format=json
            - --allow-plaintext={{ $.Values.server.allowPlaintext }}
            {{- if $.Values.server.tlsSecret }}
            - --ca-cert=/tls/ca.crt
            {{- end }}
            {{- range $pool.args }}
            - {{ . | quote }}
            {{- end }}
          # A rollout goes on only once the new worker has joined. A worker that the pool refuses exits.
          readinessProbe: { exec: { command: [test, -e, /work/ready] }, periodSeconds: 5, timeoutSeconds: 5 }
          resources:
            requests: { cpu: {{ $pool.cores | quote }}, ephemeral-storage: {{ $pool.diskGibibytes }}Gi }
            # The worker takes its capacity from this limit.
            limits: {{- merge (dict "memory" (printf "%vGi" $pool.memoryGibibytes)) $pool.devices | toYaml | nindent 14 }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            {{- if $pool.sandbox }}
            # The sandbox makes namespaces and mounts /proc, which the usual profiles forbid.
            {{- if $userNamespace }}
            procMount: Unmasked
            {{- end }}
            seccompProfile: { type: Unconfined }
            appArmorProfile: { type: Unconfined }
            {{- else }}
            seccompProfile: { type: RuntimeDefault }
            {{- end }}
          volumeMounts:
            - { name: work, mountPath: /work }
            - { name: token, mountPath: /token }
            {{- if $hostProc }}
            # The kernel lets the sandbox mount /proc only if an unmasked, writable /proc is mounted already. No action
            # sees this mount.
            - { name: proc, mountPath: /host-proc }
            {{- end }}
            {{- if $.Values.server.tlsSecret }}
            - { name: tls, mountPath: /tls }
            {{- end }}
      volumes:
        - { name: work, emptyDir: {} }
        {{- if $hostProc }}
        - { name: proc, hostPath: { path: /proc, type: Directory } }
        {{- end }}
        - { name: token, secret: { secretName: {{ $.Values.workerTokenSecret | quote }} } }
        {{- with $.Values.server.tlsSecret }}
        - { name: tls, secret: { secretName: {{ . | quote }}, items: [{ key: ca.crt, path: ca.crt }] } }
        {{- end }}
{{- end }}
