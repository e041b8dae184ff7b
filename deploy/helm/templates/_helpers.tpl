{{- define "headroom.name" -}}
{{- ternary .Release.Name (printf "%s-headroom" .Release.Name) (contains "headroom" .Release.Name) | trunc 40 | trimSuffix "-" -}}
{{- end }}

{{/* This template gives a component's labels. It takes a list of the root context and the component's name. */}}
{{- define "headroom.labels" -}}
app.kubernetes.io/name: headroom
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . | quote }}
{{- end }}

{{- define "headroom.url" -}}
grpc{{ if or .Values.server.tlsSecret (not .Values.server.allowPlaintext) }}s{{ end }}://{{ include "headroom.name" . }}:{{ .Values.server.service.port }}
{{- end }}

{{/* This template gives each pool with its defaults, as YAML. Helm's own merge would lose a false or a 0. */}}
{{- define "headroom.pools" -}}
{{- $all := dict }}
{{- range $name, $own := .Values.pools }}
{{- if not (kindIs "invalid" $own) }}
{{- if not (regexMatch "^[a-z0-9]([a-z0-9-]{0,20}[a-z0-9])?$" $name) }}
{{- fail (printf "pools: %q must be up to 22 lower-case letters, digits and hyphens" $name) }}
{{- end }}
{{- $pool := deepCopy $.Values.poolDefaults }}
{{- range $key, $value := $own }}
{{- $_ := set $pool $key $value }}
{{- end }}
{{- $_ := set $all $name $pool }}
{{- end }}
{{- end }}
{{- toYaml $all }}
{{- end }}

{{- define "headroom.config" -}}
{{ .Values.server.config }}
{{- range $name, $pool := include "headroom.pools" . | fromYaml }}
[pools.{{ $name }}]
allow-unsandboxed = {{ not $pool.sandbox }}
{{ $pool.config }}
{{- end }}
{{- end }}
