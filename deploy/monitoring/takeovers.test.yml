# promtool test rules takeovers.test.yml
# A takeover or a restart neither raises an alert, nor hides one, nor starts its clock again.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: Rounds take an hour, and b takes over in one
    interval: 1m
    input_series:
      - {series: 'fedge_jobs{instance="a",state="running"}', values: 1x399 stale}
      - {series: 'fedge_rounds_total{instance="a"}', values: 0x59 1x59 2x59 3x59 4x59 5x59 6x39 stale}
      - {series: 'fedge_jobs{instance="b",state="running"}', values: _x401 1x100}
      - {series: 'fedge_rounds_total{instance="b"}', values: 0x459 1x40}
    alert_rule_test:
      - {alertname: FedgeRoundsStalled, eval_time: 415m, exp_alerts: []}
      - {alertname: FedgeRoundsStalled, eval_time: 455m, exp_alerts: []}

  - name: Prometheus is new, and so is the job
    interval: 1m
    input_series:
      - {series: 'fedge_jobs{instance="a",state="running"}', values: 1x400}
      - {series: 'fedge_rounds_total{instance="a"}', values: 0x400}
    alert_rule_test:
      - {alertname: FedgeRoundsStalled, eval_time: 15m, exp_alerts: []}
      - {alertname: FedgeRoundsStalled, eval_time: 359m, exp_alerts: []}

  - name: The last round is at 60m, a restarts at 200m, b takes over at 300m and a at 450m, and the job ends at 480m
    interval: 1m
    input_series:
      - {series: 'fedge_jobs{instance="a",state="running"}', values: 1x199 stale _ 0 1x96 stale _x151 0 1x26 0x30}
      - {series: 'fedge_rounds_total{instance="a"}', values: 0+1x60 60x138 stale _ 0x310}
      - {series: 'fedge_jobs{instance="b",state="running"}', values: _x301 0 1x147 stale}
      - {series: 'fedge_rounds_total{instance="b"}', values: 0x510}
    alert_rule_test:
      - {alertname: FedgeRoundsStalled, eval_time: 315m, exp_alerts: []}
      - {alertname: FedgeRoundsStalled, eval_time: 419m, exp_alerts: []}
      - alertname: FedgeRoundsStalled
        eval_time: 431m
        exp_alerts: &stalled
          - exp_labels: {severity: warning, state: running}
            exp_annotations:
              summary: Jobs are running, but no round was committed in six hours. See fedge job show.
      - {alertname: FedgeRoundsStalled, eval_time: 455m, exp_alerts: *stalled}
      - {alertname: FedgeRoundsStalled, eval_time: 490m, exp_alerts: []}

  - name: A job fails as b takes over
    interval: 1m
    input_series:
      - {series: 'fedge_jobs{instance="a",state="failed"}', values: 3x9 stale}
      - {series: 'fedge_jobs{instance="b",state="failed"}', values: _x11 4x60}
    alert_rule_test:
      - alertname: FedgeJobFailed
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, state: failed}
            exp_annotations:
              summary: A job failed. fedge job list says which, and why.
      - {alertname: FedgeJobFailed, eval_time: 45m, exp_alerts: []}

  - name: Old failures are no news to b, nor is it that one is deleted
    interval: 1m
    input_series:
      - {series: 'fedge_jobs{instance="a",state="failed"}', values: 3x9 stale}
      - {series: 'fedge_jobs{instance="b",state="failed"}', values: _x11 3x9 2x9}
    alert_rule_test:
      - {alertname: FedgeJobFailed, eval_time: 15m, exp_alerts: []}
      - {alertname: FedgeJobFailed, eval_time: 25m, exp_alerts: []}

  - name: Trouble lasts through a takeover at 10m
    interval: 1m
    input_series:
      - {series: 'fedge_jobs{instance="a",state="waiting"}', values: 1x9 stale}
      - {series: 'fedge_jobs{instance="b",state="waiting"}', values: _x11 1x60}
      - {series: 'fedge_agents{instance="a",state="offline"}', values: 6x9 stale}
      - {series: 'fedge_agents{instance="b",state="offline"}', values: _x11 6x60}
      - {series: 'fedge_agents{instance="a",state="online"}', values: 4x9 stale}
      - {series: 'fedge_agents{instance="b",state="online"}', values: _x11 4x60}
      - {series: 'fedge_model_devices{instance="a",model="m",state="failed"}', values: 1x9 stale}
      - {series: 'fedge_model_devices{instance="b",model="m",state="failed"}', values: _x11 1x60}
      - {series: 'fedge_enrolments_total{instance="a",outcome="refused"}', values: 0+2x9 18x20}
      - {series: 'fedge_enrolments_total{instance="b",outcome="refused"}', values: 0x10 2+2x20}
    alert_rule_test:
      - alertname: FedgeJobWaiting
        eval_time: 61m
        exp_alerts:
          - exp_labels: {severity: warning, state: waiting}
            exp_annotations:
              summary: A job has waited for an hour. fedge job show says for what.
      - alertname: FedgeAgentsOffline
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Over half of the devices are offline. See fedge agent list.
      - alertname: FedgeModelFailing
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, model: m, state: failed}
            exp_annotations:
              summary: Some devices fail a live model's checks, and keep the one they had. fedge model show says why.
      - alertname: FedgeEnrolmentsRefused
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Many requests to join or renew were refused. Look for a spent token or a revoked device.
