{{- /* A key's value never changes, and pods name the keys that they use, so each step of a rotation rolls them. */}}
{{- with .Values.clusterSecret }}
{{- if not .existingSecret }}
{{- $live := lookup "v1" "Secret" $.Release.Namespace (include "kvrelay.clusterSecret" $) }}
{{- $data := $live.data | default dict }}
{{- $presented := dig "metadata" "annotations" "kvrelay/presented-key" .key $live }}
{{- if and (ne $presented .key) (not (and (hasKey $data .key) (eq .acceptedKey $presented))) }}
{{- fail (printf "The running pods present %[1]s, and would be cut off from pods that present %[2]s. Rotate in three upgrades of clusterSecret: key=%[1]s with acceptedKey=%[2]s; key=%[2]s with acceptedKey=%[1]s; key=%[2]s alone." $presented .key) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "kvrelay.roleMetadata" (dict "root" $ "role" "cluster") | nindent 2 }}
  annotations:
    kvrelay/presented-key: {{ .key | quote }}
data:
  {{- range list .key .acceptedKey "metrics-key" | compact | uniq }}
  {{ quote . }}: {{ get $data . | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
{{- end }}
{{- end }}
