{{- $name := include "headroom.name" . }}
{{- range $poolName, $pool := include "headroom.pools" . | fromYaml }}
{{- if $pool.maxReplicas }}
{{- $own := printf "{namespace=%q,pod=~\"%s-server-[0-9]+\",pool=%q}" $.Release.Namespace $name $poolName }}
{{- $needs := dict
  (printf "sum(headroom_queued_memory_bytes%s) + sum(headroom_memory_reserved_bytes%s)" $own $own) (div (mul $pool.memoryGibibytes 1073741824 9) 10)
  (printf "sum(headroom_queued_actions%s) + sum(headroom_used_slots%s)" $own $own) (int $pool.cores) }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $name }}-{{ $poolName }}
  labels: {{- include "headroom.labels" (list $ (printf "pool-%s" $poolName)) | nindent 4 }}
spec:
  scaleTargetRef: { name: {{ $name }}-{{ $poolName }} }
  minReplicaCount: {{ $pool.replicas }}
  maxReplicaCount: {{ $pool.maxReplicas }}
  pollingInterval: 10
  # The triggers ask for enough workers for the memory, and for the cores, of all queued and running actions.
  triggers:
    {{- range $query, $perWorker := $needs }}
    - type: prometheus
      metadata:
        serverAddress: {{ required "maxReplicas needs prometheus.url" $.Values.prometheus.url | quote }}
        query: {{ $query | quote }}
        threshold: {{ $perWorker | quote }}
        # An empty result means that there is no scheduler, and must not be taken to mean that there is no work.
        ignoreNullValues: "false"
    {{- end }}
{{- end }}
{{- end }}
