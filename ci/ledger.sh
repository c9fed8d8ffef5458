#!/usr/bin/env bash
# Syncs a lock between a CI job and its branch: ledger.sh take|push LOCK [BRANCH]
# Nothing else in the checkout changes, so the job audits and releases the commit that triggered it.
set -euo pipefail

fail() {
  echo "Error: $*" >&2
  exit 2
}

cd -- "$2"
branch=${3:-$(git branch --show-current)}
[ -n "$branch" ] || fail "$2 is on no branch, so a holdout trial could not be recorded." \
  "Audit on the release branch, and pass the card to a tag's job for \`ganaudit gate\`."
base_ref=refs/ganaudit/taken

fetch_branch() {
  git fetch --quiet --no-recurse-submodules origin "refs/heads/$branch"
}

# Prints the tree of commit $1 with its lock replaced by the working copy's, even if gitignored.
write_tree_with_lock() (
  temporary_directory=$(mktemp -d)
  trap 'rm -r "$temporary_directory"' EXIT
  export GIT_INDEX_FILE=$temporary_directory/index
  git read-tree "$1" && git add --force -- . ':!.*' && git write-tree
)

case $1 in
take)
  fetch_branch
  git update-ref "$base_ref" FETCH_HEAD
  # This checks the credentials, but no branch rule: only `push` shows that a trial is recorded.
  git push --quiet --dry-run origin "$base_ref:refs/heads/$branch" ||
    fail "This job cannot push to $branch, so a holdout trial could not be recorded."
  git restore --source "$base_ref" -- .
  ;;
push)
  [ "$(write_tree_with_lock "$base_ref")" != "$(git rev-parse "$base_ref^{tree}")" ] || exit 0
  for _ in 1 2 3; do
    fetch_branch
    git diff --quiet "$base_ref" FETCH_HEAD -- . ||
      fail "$2 changed on $branch during the audit, so this trial is not recorded. Run it again."
    tree=$(write_tree_with_lock FETCH_HEAD)
    commit=$(git -c user.name=ganaudit -c user.email=ganaudit@invalid \
      commit-tree -p FETCH_HEAD -m "Record a holdout trial" "$tree")
    git push --quiet origin "$commit:refs/heads/$branch" && exit 0
  done
  fail "The ledger could not be pushed to $branch, so this trial is not recorded and its result" \
    "must not be used. If the branch is protected, let this job push to it."
  ;;
*) fail "The first argument must be take or push." ;;
esac
