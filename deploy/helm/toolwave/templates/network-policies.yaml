{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
{{- $release := dict "podSelector" (dict "matchLabels" (include "toolwave.release" . | fromYaml)) }}
{{- $confined := kindIs "slice" $policy.egress }}
{{- range $service, $port := include "toolwave.ports" . | fromYaml }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "toolwave.metadata" (list $ $service) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "toolwave.selector" (list $ $service) | nindent 6 }}
  policyTypes: [Ingress{{ if $confined }}, Egress{{ end }}]
  ingress:
    - from: {{ prepend $policy.clients $release | toJson }}
      ports: [{port: {{ $port }}}]
    {{- /* An empty `from` would let everyone in. */}}
    {{- if and $.Values.metrics.enabled $policy.scrapers }}
    - from: {{ toJson $policy.scrapers }}
      ports: [{port: 9464}]
    {{- end }}
  {{- if $confined }}
  egress:
    - to: [{{ toJson $release }}]
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- range $policy.egress }}
    - {{ toJson . }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if not .Values.valkey.externalSecret }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "toolwave.metadata" (list . "valkey") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "toolwave.selector" (list . "valkey") | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - from: [{{ toJson $release }}]
      ports: [{port: 6379}]
{{- end }}
{{- end }}
