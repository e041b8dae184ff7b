{{- with .Values.prometheus.tokenSecret }}
{{- $labels := include "headroom.labels" (list $ "server") -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "headroom.name" $ }}
  labels: {{- merge (fromYaml $labels) $.Values.prometheus.labels | toYaml | nindent 4 }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  podMetricsEndpoints:
    - port: headroom
      interval: 15s
      authorization:
        credentials: { name: {{ . | quote }}, key: token }
      {{- if or $.Values.server.tlsSecret (not $.Values.server.allowPlaintext) }}
      scheme: https
      tlsConfig:
        serverName: {{ include "headroom.name" $ }}
        ca:
          secret: { name: {{ $.Values.server.tlsSecret | default . | quote }}, key: ca.crt }
      {{- end }}
{{- end }}
