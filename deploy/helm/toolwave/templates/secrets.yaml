{{- /* What the cluster already has is kept, so that an upgrade locks nobody out. */}}
{{- if not .Values.auth.existingSecret }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "toolwave.metadata" (list . "tokens") | nindent 2 }}
data:
  {{- with (lookup "v1" "Secret" .Release.Namespace (include "toolwave.tokenSecret" .)).data }}
  {{- toYaml . | nindent 2 }}
  {{- else }}
  {{- $client := randAlphaNum 40 }}
  {{- $dispatcher := randAlphaNum 40 }}
  tokens: {{ printf "default %s\ntoolwave-dispatcher %s\n" $client $dispatcher | b64enc }}
  client-token: {{ b64enc $client }}
  dispatcher-token: {{ b64enc $dispatcher }}
  {{- end }}
{{- end }}
{{- if not (or .Values.valkey.externalSecret .Values.valkey.passwordSecret) }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "toolwave.metadata" (list . "valkey") | nindent 2 }}
data:
  {{- with (lookup "v1" "Secret" .Release.Namespace (include "toolwave.passwordSecret" .)).data }}
  {{- toYaml . | nindent 2 }}
  {{- else }}
  password: {{ randAlphaNum 40 | b64enc }}
  {{- end }}
{{- end }}
