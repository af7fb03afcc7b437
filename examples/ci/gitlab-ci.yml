# Gates each merge request against its merge base, and promotes each commit of the default branch that passes.
variables:
  # SET THIS to where the suite comes from, as in git+https://HOST/OWNER/paddle-regression-suite@COMMIT
  # or the URL of a wheel. It is not on PyPI: never install it by its bare name.
  SUITE_SOURCE: ""
  GIT_DEPTH: "0" # the merge base must be in the clone

workflow:
  auto_cancel:
    on_new_commit: interruptible # by default a new commit also cancels a `promote` that still waits

.gate:
  image: python:3.11
  before_script:
    - python -m pip install "paddle-regression-suite[cpu] @ ${SUITE_SOURCE:?set it at the top of this file}"
  artifacts:
    when: always
    paths: [outputs/gate/report.html, outputs/gate/report.md, outputs/gate/verdict.json]
    reports:
      junit: outputs/gate/junit.xml

gate:
  extends: .gate
  interruptible: true
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  script:
    # The first is set where the pipeline runs on the result of the merge, as in a merge train.
    - base=${CI_MERGE_REQUEST_TARGET_BRANCH_SHA:-$CI_MERGE_REQUEST_DIFF_BASE_SHA}
    - suite gate matrix=gate baseline.dir=baselines against="$base" out=outputs/gate

promote:
  extends: .gate
  rules:
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
  resource_group: gate-store # each run adds to the store that the last one saved
  cache:
    key: gate-store
    paths: [mlruns]
    when: always
  script:
    - base=$(git rev-parse --verify --quiet "$CI_COMMIT_BEFORE_SHA^{commit}" || echo null)
    - suite gate matrix=gate baseline.dir=baselines baseline.missing=ignore against="$base" out=outputs/gate
    - run=$(python -c 'import json; print(json.load(open("outputs/gate/verdict.json"))["run_id"])')
    - git config user.name "$GITLAB_USER_LOGIN"
    - suite baseline promote "$run" --reason "merged as $CI_COMMIT_SHA"
