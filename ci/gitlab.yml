# Save as .gitlab-ci.yml, with ganaudit as a submodule at tools/ganaudit. The ledger is pushed with
# the job's token: allow that under Settings > CI/CD > Job token permissions.
.audit:
  image: python:3.14
  variables:
    GIT_SUBMODULE_STRATEGY: normal
  before_script:
    - pip install --quiet './tools/ganaudit[sign]'
  artifacts:
    when: always
    paths: [ganaudit-card/card.*]
    reports:
      junit: ganaudit-card/card.xml

tuning:
  extends: .audit
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  # Whoever opens a merge request can restore a cache. So only features are cached, which contain no
  # pixels, and only from this job, which never reads the holdout.
  cache:
    key: ganaudit-features
    paths: [.ganaudit-features]
    when: always
  script:
    - export GANAUDIT_CACHE=$(mktemp -d)
    - mkdir -p .ganaudit-features && ln -s "$PWD/.ganaudit-features" "$GANAUDIT_CACHE/features"
    - ganaudit evaluate runs --split tuning --lock ganaudit.lock --out ganaudit-card || code=$?
    - rm -r "$GANAUDIT_CACHE"
    - ganaudit card ganaudit-card --out ganaudit-card/card.xml
    - exit "${code:-0}"

release:
  extends: .audit
  rules:
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
  resource_group: ganaudit-ledger # serializes writes to the ledger
  script:
    - bash tools/ganaudit/ci/ledger.sh take ganaudit.lock "$CI_COMMIT_BRANCH"
    # The result stays in a temporary directory until its entry is pushed.
    - pending=$(mktemp -d)
    - >-
      GANAUDIT_CACHE=$pending/cache ganaudit evaluate runs --split holdout --lock ganaudit.lock
      --out "$pending/card" > "$pending/log" || code=$?
    - rm -rf "$pending/cache"
    - bash tools/ganaudit/ci/ledger.sh push ganaudit.lock "$CI_COMMIT_BRANCH" || { rm -r "$pending"; exit 2; }
    - bash tools/ganaudit/ci/publish.sh "$pending" ganaudit-card
    - rm -r "$pending"
    - ganaudit card ganaudit-card --out ganaudit-card/card.xml
    - exit "${code:-0}"
