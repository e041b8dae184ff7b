{{- $name := include "headroom.name" . }}
{{- $labels := include "headroom.labels" (list . "server") }}
{{- $server := .Values.server }}
{{- $shared := .Values.shared }}
{{- if ne (empty $shared.database) (empty $shared.bucket) }}
{{- fail "set both shared.database and shared.bucket, or neither" }}
{{- else if and (gt (int $server.replicas) 1) (not $shared.database) }}
{{- fail "several servers need shared.database and shared.bucket" }}
{{- end -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}-server
  labels: {{- $labels | nindent 4 }}
  annotations: {{- toYaml $server.serviceAccountAnnotations | nindent 4 }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
data:
  headroom.toml: {{ include "headroom.config" . | quote }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
  annotations: {{- toYaml $server.service.annotations | nindent 4 }}
spec:
  type: {{ $server.service.type }}
  selector: {{- $labels | nindent 4 }}
  ports:
    - { name: headroom, port: {{ $server.service.port }}, targetPort: headroom }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}-server
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ $server.replicas }}
  serviceName: {{ $name }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        checksum/config: {{ include "headroom.config" . | sha256sum | quote }}
    spec:
      serviceAccountName: {{ $name }}-server
      enableServiceLinks: false
      imagePullSecrets: {{- toYaml .Values.imagePullSecrets | nindent 8 }}
      nodeSelector: {{- toYaml $server.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml $server.tolerations | nindent 8 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- $labels | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: server
          image: {{ $server.image | quote }}
          command: [headroom, server]
          args:
            - --auth
            - --listen=0.0.0.0:8980
            - --config=/etc/headroom/headroom.toml
            - --data-dir=/data/headroom
            - --max-size={{ div (mul $server.storage.gibibytes 1024 4) 5 }}MiB
            - --log-format=json
            - --allow-plaintext={{ $server.allowPlaintext }}
            {{- if $server.tlsSecret }}
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            {{- end }}
            {{- if $shared.database }}
            - --advertise=$(POD_IP)
            {{- range $flag, $value := dict "database" $shared.database "bucket" $shared.bucket "bucket-size" $shared.bucketSize "s3-endpoint" $shared.s3Endpoint "s3-region" $shared.s3Region }}
            {{- if $value }}
            - {{ printf "--%s=%v" $flag $value | quote }}
            {{- end }}
            {{- end }}
            {{- end }}
          env:
            - { name: POD_IP, valueFrom: { fieldRef: { fieldPath: status.podIP } } }
            {{- if $server.tlsSecret }}
            # These two variables are for `headroom` commands that are run in this pod.
            - { name: HEADROOM_SERVER, value: "grpcs://localhost:8980" }
            - { name: HEADROOM_CA_CERT, value: /tls/ca.crt }
            {{- end }}
          {{- with $shared.secret }}
          envFrom:
            - secretRef: { name: {{ . | quote }} }
          {{- end }}
          ports:
            - { name: headroom, containerPort: 8980 }
          # The server answers these probes in plain text, even when it has TLS.
          startupProbe: { httpGet: { path: /healthz, port: headroom }, periodSeconds: 2, failureThreshold: 150 }
          livenessProbe: { httpGet: { path: /healthz, port: headroom }, timeoutSeconds: 5, failureThreshold: 6 }
          readinessProbe: { httpGet: { path: /readyz, port: headroom }, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 3 }
          resources: {{- toYaml $server.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: config, mountPath: /etc/headroom }
            {{- if $server.tlsSecret }}
            - { name: tls, mountPath: /tls }
            {{- end }}
      volumes:
        - { name: config, configMap: { name: {{ $name }} } }
        {{- with $server.tlsSecret }}
        - { name: tls, secret: { secretName: {{ . | quote }} } }
        {{- end }}
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $server.storage.className }}
        storageClassName: {{ . | quote }}
        {{- end }}
        resources:
          requests: { storage: {{ $server.storage.gibibytes }}Gi }
{{- if gt (int $server.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}-server
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- $labels | nindent 6 }}
{{- end }}
