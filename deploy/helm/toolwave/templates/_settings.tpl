{{/* Each takes (list $ SERVICE). */}}

{{- define "toolwave.toml" -}}
{{- $values := (first .).Values -}}
{{ mergeOverwrite (deepCopy $values.settings) (get $values (last .)).settings | toToml }}
{{- end }}

{{/* Secrets are under /run, since the confined shell can read /etc. */}}
{{- define "toolwave.env" -}}
{{- $service := last . }}
{{- with first . }}
{{- $name := include "toolwave.name" . }}
{{- $ports := include "toolwave.ports" . | fromYaml }}
{{- $own := get .Values $service }}
{{- $tls := .Values.tls -}}
- {name: TOOLWAVE_LISTEN, value: "0.0.0.0:{{ get $ports $service }}"}
- {name: TOOLWAVE_LOG_FORMAT, value: json}
- {name: TOOLWAVE_DRAIN_TIMEOUT_MS, value: "{{ int64 $own.drainTimeoutMs }}"}
- {name: TOOLWAVE_TOKEN_FILE, value: /run/toolwave/auth/tokens}
{{- if $tls.plaintext }}
- {name: TOOLWAVE_PLAINTEXT, value: "true"}
{{- else }}
- {name: TOOLWAVE_TLS_CERT, value: /run/toolwave/tls/tls.crt}
- {name: TOOLWAVE_TLS_KEY, value: /run/toolwave/tls/tls.key}
{{- end }}
{{- if $tls.mutual }}
- {name: TOOLWAVE_TLS_CLIENT_CA, value: /run/toolwave/tls/ca.crt}
{{- end }}

{{- if eq $service "proxy" }}
- {name: TOOLWAVE_UPSTREAM, value: {{ quote $own.upstream }}}
{{- else }}
- {name: TOOLWAVE_HEALTH_LISTEN, value: "0.0.0.0:7470"}
{{- end }}

{{- if eq $service "budget" }}
- {name: TOOLWAVE_DELEGATES, value: toolwave-dispatcher}
{{- end }}

{{- if eq $service "dispatcher" }}
- {name: TOOLWAVE_BUDGET_ADDRESS, value: "{{ $name }}-budget.{{ .Release.Namespace }}.svc:{{ $ports.budget }}"}
- name: TOOLWAVE_TOKEN
  valueFrom:
    secretKeyRef: {name: {{ include "toolwave.tokenSecret" . | quote }}, key: dispatcher-token}
{{- if $tls.secretName }}
- {name: TOOLWAVE_TLS_CA, value: /run/toolwave/tls/ca.crt}
{{- end }}
{{- if $tls.mutual }}
- {name: TOOLWAVE_CLIENT_CERT, value: /run/toolwave/tls/tls.crt}
- {name: TOOLWAVE_CLIENT_KEY, value: /run/toolwave/tls/tls.key}
{{- end }}
{{- if $own.workspace }}
- {name: TOOLWAVE_WORKSPACE, value: /workspace}
{{- end }}
{{- end }}

{{- if .Values.valkey.externalSecret }}
- name: TOOLWAVE_VALKEY_URL
  valueFrom:
    secretKeyRef: {name: {{ quote .Values.valkey.externalSecret }}, key: url}
{{- else }}
- name: VALKEY_PASSWORD
  valueFrom:
    secretKeyRef: {name: {{ include "toolwave.passwordSecret" . | quote }}, key: password}
- {name: TOOLWAVE_VALKEY_URL, value: "valkey://:$(VALKEY_PASSWORD)@{{ $name }}-valkey:6379"}
{{- end }}

{{- if .Values.metrics.enabled }}
- {name: OTEL_METRICS_EXPORTER, value: prometheus}
- {name: OTEL_EXPORTER_PROMETHEUS_HOST, value: 0.0.0.0}
{{- end }}
{{- with .Values.tracing.endpoint }}
- {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ quote . }}}
{{- end }}
- {name: OTEL_EXPORTER_OTLP_PROTOCOL, value: {{ .Values.tracing.protocol }}}
{{- range $own.env }}
- {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}
