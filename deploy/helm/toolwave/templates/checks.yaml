{{- /* Choices that the schema could refuse, but not explain. All are reported at once. */}}
{{- $problems := list }}
{{- $tls := .Values.tls }}
{{- $own := "^(listen|health.listen|log.format|drain.timeout.ms|token.file|plaintext|tls.*|delegates|budget.address|valkey.url|workspace|state.dir)$" }}
{{- if not .Values.image.repository }}
{{- $problems = append $problems "No image is published: build deploy/Dockerfile, push it, and --set image.repository=REGISTRY/toolwave" }}
{{- end }}
{{- if eq (empty $tls.secretName) (not $tls.plaintext) }}
{{- $problems = append $problems "Choose one: --set tls.secretName=SECRET (with tls.crt, tls.key and ca.crt), or --set tls.plaintext=true to send tokens unencrypted" }}
{{- end }}
{{- if and $tls.mutual $tls.plaintext }}
{{- $problems = append $problems "tls.mutual needs TLS: set tls.secretName in place of tls.plaintext" }}
{{- end }}
{{- range $service, $_ := include "toolwave.ports" . | fromYaml }}
{{- range keys $.Values.settings (get $.Values $service).settings }}
{{- if regexMatch $own . }}
{{- $problems = append $problems (printf "The chart sets %s itself: remove it from settings, and see values.yaml" .) }}
{{- end }}
{{- end }}
{{- with (get $.Values $service).autoscaling }}
{{- if and .enabled (gt (int .minReplicas) (int .maxReplicas)) }}
{{- $problems = append $problems (printf "%s.autoscaling.minReplicas is above maxReplicas: lower it" $service) }}
{{- end }}
{{- end }}
{{- end }}
{{- if $problems }}
{{- fail (printf "\n- %s" (join "\n- " (uniq $problems))) }}
{{- end }}
