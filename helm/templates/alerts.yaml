{{- /* A labelled counter appears with its first event, which increase() alone would miss. Takes the series. */}}
{{- define "kvrelay.recently" -}}
(increase({{ . }}[10m]) > 0 or ({{ . }} unless last_over_time({{ . }}[1h] offset 10m)))
{{- end }}
{{- with .Values.monitoring }}
{{- if .alerts.enabled }}
{{- $ours := printf `namespace="%s",release="%s"` $.Release.Namespace $.Release.Name }}
{{- $by := "namespace, release" }}
{{- $byModel := print $by ", model_name, model_version" }}
{{- $ofModel := `{{ with $labels.model_name }} for {{ . }}{{ end }}{{ with $labels.model_version }}@{{ . }}{{ end }}` }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "kvrelay.metadata" $ | nindent 2 }}
    {{- with .labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  groups:
    - name: kvrelay
      rules:
        - alert: KvrelayNoRouter
          expr: |-
            absent(kvrelay_router_open_sequences{ {{- $ours -}} })
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: No router can be scraped.
        - alert: KvrelayNoWorkers
          # A version that gets no traffic needs none, while another of its name serves.
          expr: |-
            sum by ({{ $byModel }}, pod) (kvrelay_router_workers{ {{- $ours -}} }) == 0
              unless on ({{ $byModel }}, pod) (kvrelay_fleet_traffic_share{ {{- $ours -}} } == 0
                and on ({{ $by }}, pod, model_name) kvrelay_router_workers{ {{- $ours -}} } > 0)
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: {{ `Router {{ $labels.pod }}` }} has no worker{{ $ofModel }}, and its requests will soon be given up.
        - alert: KvrelayRequestsGivenUp
          expr: |-
            sum by ({{ $by }}, cause) {{ include "kvrelay.recently" (printf "kvrelay_router_requests_given_up_total{%s}" $ours) }} > 0
          labels: {severity: critical}
          annotations:
            summary: {{ `Accepted requests were lost ({{ $labels.cause }}).` }}
        - alert: KvrelayServerErrors
          expr: |-
            sum by ({{ $by }}) (rate(kvrelay_router_errors_total{ {{- $ours }},status=~"5.."}[5m]))
              > 0.01 * sum by ({{ $by }}) (rate(kvrelay_router_requests_total{ {{- $ours -}} }[5m]))
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: Over 1% of requests get a 5xx.
        - alert: KvrelayTierMissing
          expr: |-
            max by ({{ $byModel }}, role) (kvrelay_router_workers{ {{- $ours -}} }) == 0
              and on ({{ $byModel }}) kvrelay_router_workers{ {{- $ours -}} } > 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: {{ `There is no {{ $labels.role }}` }} worker{{ $ofModel }}, so the other role does both jobs.
        - alert: KvrelayWorkerNotReady
          expr: |-
            kvrelay_worker_ready{ {{- $ours -}} } == 0 or up{ {{- $ours }},component=~".*(prefill|decode|colocated|combined)"} == 0
          for: 20m
          labels: {severity: warning}
          annotations:
            summary: {{ `Worker {{ $labels.pod }} is not serving.` }}
        - alert: KvrelayWorkersFailing
          # Every router counts each loss.
          expr: |-
            max by ({{ $by }}) (sum by ({{ $by }}, pod) (increase(kvrelay_router_workers_lost_total{ {{- $ours -}} }[30m]))) >= 3
          labels: {severity: warning}
          annotations:
            summary: Workers keep going without a drain.
        - alert: KvrelayTenantsFileBroken
          expr: |-
            max by ({{ $by }}) (kvrelay_router_tenants_file_broken{ {{- $ours -}} }) > 0
          for: 2m
          labels: {severity: warning}
          annotations:
            summary: The tenants file has an error, so its changes are not in force and no new router can start.
        - alert: KvrelayOverloaded
          # A tenant that reaches its own limits is no sign of overload.
          expr: |-
            sum by ({{ $by }}) (rate(kvrelay_router_error_causes_total{ {{- $ours }},status="429",cause!~".*_per_minute|max_concurrent_requests"}[5m])) > 0
              or sum by ({{ $by }}) (min_over_time(kvrelay_router_queued_requests{ {{- $ours -}} }[2m])) > 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: Requests keep queueing in the routers, or are refused with a 429.
        - alert: KvrelaySlowFirstToken
          expr: |-
            histogram_quantile(0.9, sum by ({{ $by }}, le) (rate(kvrelay_router_time_to_first_token_seconds_bucket{ {{- $ours -}} }[5m])))
              > {{ .alerts.firstTokenSeconds }}
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: One request in ten waits over {{ .alerts.firstTokenSeconds }} s for its first token.
        - alert: KvrelaySlowOutput
          expr: |-
            histogram_quantile(0.9, sum by ({{ $by }}, le) (rate(kvrelay_router_time_per_output_token_seconds_bucket{ {{- $ours -}} }[5m])))
              > {{ .alerts.outputTokenSeconds }}
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: One request in ten takes over {{ .alerts.outputTokenSeconds }} s a token.
        - alert: KvrelayKvPressure
          expr: |-
            sum by ({{ $by }}, pod) (rate(kvrelay_worker_preemptions_total{ {{- $ours -}} }[5m])) > 0.1
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: {{ `Worker {{ $labels.pod }} keeps preempting sequences for lack of KV pages.` }}
        - alert: KvrelayKvCopiesFailing
          expr: |-
            sum by ({{ $by }}, route, reason) (rate(kvrelay_kv_failures_total{ {{- $ours }},reason!="checksum"}[5m])) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: {{ `KV copies by {{ $labels.route }} keep failing ({{ $labels.reason }}), so tokens are computed again.` }}
        - alert: KvrelayKvDamaged
          expr: |-
            sum by ({{ $by }}, pod, route) {{ include "kvrelay.recently" (printf `kvrelay_kv_failures_total{%s,reason="checksum"}` $ours) }} > 0
          labels: {severity: warning}
          annotations:
            summary: {{ `Worker {{ $labels.pod }} got damaged KV by {{ $labels.route }}, and discarded it.` }}
{{- end }}
{{- end }}
