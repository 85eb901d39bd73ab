{{/* Short enough to take a suffix, and a StatefulSet's revision hash after that. */}}
{{- define "toolwave.name" -}}
{{- ternary .Release.Name (printf "%s-toolwave" .Release.Name) (contains "toolwave" .Release.Name) | trunc 45 | trimSuffix "-" -}}
{{- end }}

{{- define "toolwave.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/* The services of this release, each with its port. */}}
{{- define "toolwave.ports" -}}
dispatcher: 7471
budget: 7471
{{- if .Values.proxy.upstream }}
proxy: 7472
{{- end }}
{{- end }}

{{- define "toolwave.tokenSecret" -}}
{{ .Values.auth.existingSecret | default (printf "%s-tokens" (include "toolwave.name" .)) }}
{{- end }}

{{- define "toolwave.passwordSecret" -}}
{{ .Values.valkey.passwordSecret | default (printf "%s-valkey" (include "toolwave.name" .)) }}
{{- end }}

{{- define "toolwave.release" -}}
app.kubernetes.io/name: toolwave
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* This and the next take (list $ COMPONENT). */}}
{{- define "toolwave.selector" -}}
{{ include "toolwave.release" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "toolwave.metadata" -}}
name: {{ include "toolwave.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "toolwave.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "toolwave.pod" -}}
automountServiceAccountToken: false
{{- /* A Service named toolwave-… would set TOOLWAVE_… variables, which are settings. */}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- with .Values.nodeSelector }}
nodeSelector: {{ toJson . }}
{{- end }}
{{- with .Values.tolerations }}
tolerations: {{ toJson . }}
{{- end }}
{{- end }}

{{- define "toolwave.container" -}}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}
