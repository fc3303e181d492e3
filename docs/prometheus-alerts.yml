# Alert rules for the metrics of `nvtop-py serve --prometheus`. List this file under rule_files in prometheus.yml.
groups:
  - name: nvtop-py
    rules:
      - alert: GpuNodeFault
        expr: nvtop_py_finding_info{severity="critical", job_id=""}
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.id }} on {{ $labels.instance }}{{ with $labels.gpu }}, GPU {{ . }}{{ end }}'

      - alert: GpuNodeDegraded
        expr: nvtop_py_finding_info{severity="warning", job_id=""}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.id }} on {{ $labels.instance }}{{ with $labels.gpu }}, GPU {{ . }}{{ end }}'

      # One alert for each job, however many nodes and GPUs it has.
      - alert: JobStalled
        expr: max by (job_id, user) (nvtop_py_finding_info{id="rank-stalled", severity!="info"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: 'Job {{ $labels.job_id }} of {{ $labels.user }} stands still'

      - alert: JobInefficient
        expr: max by (job_id, user, id) (nvtop_py_finding_info{id!="rank-stalled", severity!="info", job_id!=""})
        for: 30m
        labels: {severity: info}
        annotations:
          summary: 'Job {{ $labels.job_id }} of {{ $labels.user }} has had {{ $labels.id }} for 30 minutes'

      # If `serve` itself dies, its series vanish. A target is known by its job_name, or by its last day's series.
      - alert: NvtopDown
        expr: up{job=~"nvtop.*"} == 0 or (up == 0 and on (job, instance) last_over_time(nvtop_py_collector_up[1d]))
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: 'nvtop-py on {{ $labels.instance }} cannot be scraped, so no finding can show'

      - alert: NvtopCollectorDown
        expr: nvtop_py_collector_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: 'The collector on {{ $labels.instance }} sends nothing, so no finding can show'
