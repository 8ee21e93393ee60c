{{- /* Takes a pod's spec. */}}
{{- define "kvrelay.tlsModeOf" -}}
{{- $mode := "off" }}
{{- range .containers }}
{{- $arguments := .args | default list }}
{{- if has "--cluster-tls=/tls" $arguments }}{{ $mode = "require" }}{{ end }}
{{- range list "accept" "prefer" }}{{ if has (print "--cluster-tls-mode=" .) $arguments }}{{ $mode = . }}{{ end }}{{ end }}
{{- end }}
{{- $mode -}}
{{- end }}

{{- $tls := .Values.clusterTls }}
{{- if and $tls.existingSecret ($tls.certManager).enabled }}
{{- fail "clusterTls has both an existingSecret and certManager. Choose one." }}
{{- end }}

{{- /* Only neighbouring steps can talk. Pods are asked, since one that drains still counts, but only when the step
       changes: no other upgrade needs permission to list them. */}}
{{- $steps := dict "off" 0 "accept" 1 "prefer" 2 "require" 3 }}
{{- $wanted := include "kvrelay.tlsMode" . }}
{{- $routers := lookup "apps/v1" "Deployment" .Release.Namespace (print (include "kvrelay.fullname" .) "-router") }}
{{- $current := include "kvrelay.tlsModeOf" (dig "spec" "template" "spec" dict $routers) }}
{{- if and .Release.IsUpgrade (ne $current $wanted) (not $tls.skipSteps) }}
{{- $ours := include "kvrelay.selector" . | fromYaml }}
{{- range (lookup "v1" "Pod" .Release.Namespace "").items }}
{{- $labels := .metadata.labels | default dict }}
{{- $isOurs := deepEqual $ours (pick $labels "app.kubernetes.io/name" "app.kubernetes.io/instance") }}
{{- if and $isOurs (eq .status.phase "Running") (ne (get $labels "app.kubernetes.io/component") "test") }}
{{- $mode := include "kvrelay.tlsModeOf" .spec }}
{{- if not (has (sub (get $steps $mode) (get $steps $wanted) | int) (list -1 0 1)) }}
{{- fail (printf "Pod %s runs with mutual TLS at %q, and could not talk to pods at %q. Go through off (no certificate) and clusterTls.mode accept, prefer and require one upgrade at a time, each once the pods of the one before have gone. To switch at once and lose the open requests, set clusterTls.skipSteps." .metadata.name $mode $wanted) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- if ($tls.certManager).enabled }}
{{- $name := include "kvrelay.fullname" . }}
{{- if not $tls.certManager.issuerRef }}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "kvrelay.roleMetadata" (dict "root" . "role" "root") | nindent 2 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "kvrelay.roleMetadata" (dict "root" . "role" "ca") | nindent 2 }}
spec:
  isCA: true
  commonName: kvrelay CA
  secretName: {{ $name }}-ca
  duration: 87600h
  # Pods see a renewal at different times, so the authority's key must outlast it.
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Never}
  issuerRef: {kind: Issuer, name: {{ $name }}-root}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "kvrelay.roleMetadata" (dict "root" . "role" "ca") | nindent 2 }}
spec:
  ca: {secretName: {{ $name }}-ca}
{{- end }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "kvrelay.roleMetadata" (dict "root" . "role" "tls") | nindent 2 }}
spec:
  commonName: kvrelay
  dnsNames: [kvrelay]
  usages: [digital signature, server auth, client auth]
  secretName: {{ include "kvrelay.tlsSecret" . }}
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Always}
  issuerRef: {{ $tls.certManager.issuerRef | default (dict "kind" "Issuer" "name" (print $name "-ca")) | toJson }}
{{- end }}
