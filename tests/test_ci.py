import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.samples import ROOT

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
STEPS = {step.get("name"): step for step in ACTION["runs"]["steps"]}
GITLAB = yaml.safe_load((ROOT / "ci/gitlab.yml").read_text())
LEDGER = "ganaudit.lock/ledger.jsonl"
GIT_IDENTITY = ["-c", "user.name=team", "-c", "user.email=team@example.com"]

needs_actionlint = pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")


def run_git(*arguments):
    return subprocess.run(["git", *arguments], check=True, capture_output=True, text=True).stdout


def run_bash(script, directory, **variables):
    shell = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", script]
    environment = os.environ | variables
    return subprocess.run(shell, cwd=directory, env=environment, capture_output=True, text=True)


def run_step(name, directory=".", **variables):
    return run_bash(STEPS[name]["run"], directory, **STEPS[name]["env"] | variables)


@needs_actionlint
def test_actionlint_accepts_the_example_and_the_actions_own_steps():
    """actionlint does not check a composite action's steps, so they are copied into a workflow."""
    run_git("init")
    Path("tools/ganaudit").mkdir(parents=True)
    Path(".github/workflows").mkdir(parents=True)
    shutil.copy(ROOT / "action.yml", "tools/ganaudit")
    shutil.copy(ROOT / "ci/github.yml", ".github/workflows")
    steps = {
        "on": {
            "workflow_call": {"inputs": {name: {"type": "string"} for name in ACTION["inputs"]}}
        },
        "jobs": {"audit": {"runs-on": "ubuntu-latest", "steps": ACTION["runs"]["steps"]}},
    }
    Path(".github/workflows/steps.yml").write_text(yaml.safe_dump(steps))
    result = subprocess.run(["actionlint"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def run_action(split="holdout", directory="job", **inputs):
    """Run the action's steps from "Fetch the latest ledger" on, under their conditions, as in a
    private repository. Returns the exit code, the output, and the names of the steps that ran."""
    runner_temp = Path("runner").resolve()
    runner_temp.mkdir()
    context = {
        "runner.temp": str(runner_temp),
        "inputs.split": split,
        "inputs.lock": "ganaudit.lock",
    }
    context |= {"inputs.checkpoints": "runs", "inputs.arguments": "", "inputs.signing-key": ""}
    context |= {f"inputs.{name}": value for name, value in inputs.items()}
    variables = {
        "GITHUB_ACTION_PATH": str(ROOT),
        "GITHUB_OUTPUT": str(runner_temp / "output"),
        "GITHUB_STEP_SUMMARY": str(Path("summary.md").resolve()),
        "RUNNER_TEMP": str(runner_temp),
    }
    exit_code, output, step_names = 0, "", []
    for step in ACTION["runs"]["steps"][2:]:
        conditions = {
            "always()": True,
            "github.event.repository.private": True,
            "inputs.split == 'tuning'": split == "tuning",
            "inputs.split != 'tuning'": split != "tuning",
            "inputs.split == 'holdout'": split == "holdout",
            "steps.audit.outcome != 'skipped'": "Audit" in step_names,
        }
        terms = step["if"].split(" && ") if "if" in step else []
        if (exit_code and "always()" not in terms) or not all(map(conditions.__getitem__, terms)):
            continue
        step_names.append(step["name"])
        if "run" in step:
            environment = {
                name: re.sub(r"\$\{\{ (\S+) \}\}", lambda match: context[match[1]], value)
                for name, value in step["env"].items()
            }
            result = run_bash(step["run"], directory, **variables, **environment)
            exit_code, output = (
                exit_code or result.returncode,
                output + result.stdout + result.stderr,
            )
        if (runner_temp / "output").exists():
            name, _, value = (runner_temp / "output").read_text().strip().partition("=")
            context[f"steps.audit.outputs.{name}"] = value
    return exit_code, output, step_names


def run_gitlab_job(name):
    run_git("-C", "job", "checkout", "--detach")
    Path("job/tools").mkdir()
    Path("job/tools/ganaudit").symlink_to(ROOT)
    result = run_bash("\n".join(GITLAB[name]["script"]), "job", CI_COMMIT_BRANCH="main")
    return result.returncode, result.stdout + result.stderr


@pytest.fixture
def fake_ganaudit(monkeypatch):
    """Install a stub whose `evaluate` prints its arguments and writes a failed audit's files."""
    Path("bin").mkdir()
    Path("bin/ganaudit").write_text(f"""#!/bin/bash
[ "$1" = card ] && exit 0
printf '%s\\n' "$@"
[[ "$*" != *"--split holdout"* ]] || echo ours >> {LEDGER}
while [ "$1" != --out ]; do shift; done
mkdir -p "$2/private" "$GANAUDIT_CACHE"/{{features,readings}}
touch "$2/private/review.html" "$GANAUDIT_CACHE"/{{features/entry,readings/thumbnails}}
echo VERDICT | tee "$2/card.json" "${{GITHUB_STEP_SUMMARY:-/dev/null}}"
exit 1
""")
    Path("bin/ganaudit").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').resolve()}:{os.environ['PATH']}")


def test_action_inputs_are_not_shell_expanded_and_the_exit_code_is_propagated(fake_ganaudit):
    inputs = {"checkpoints": "my runs; $(id)", "arguments": "--samples 9\n--no-images"}
    exit_code, output, _ = run_action("tuning", ".", **inputs, **{"signing-key": "secret"})
    *arguments, _ = output.splitlines()
    assert (exit_code, arguments[-1]) == (1, "my runs; $(id)")
    assert arguments[:5] == ["evaluate", "--samples", "9", "--no-images", "--sign"]
    assert not Path(arguments[5]).exists()


def push_concurrent_commit(*files):
    """Append a line to each file and push it from another clone."""
    run_git("-C", "theirs", "pull", "origin", "main")
    for name in files:
        with Path("theirs", name).open("a") as file:
            file.write("theirs\n")
    run_git("-C", "theirs", *GIT_IDENTITY, "commit", "--all", "--message", "More")
    run_git("-C", "theirs", "push", "origin", "main")


def read_pushed_lines(name):
    return run_git("-C", "origin", "show", f"main:{name}").split()


@pytest.fixture
def checkout():
    """Create a shallow checkout in job/ that is one commit behind its branch."""
    run_git("init", "--bare", "--initial-branch", "main", "origin")
    run_git("clone", "origin", "theirs")
    run_git("-C", "theirs", "checkout", "-B", "main")
    Path("theirs/ganaudit.lock").mkdir()
    for name in (LEDGER, "weights.pt"):
        Path("theirs", name).write_text("first\n")
    run_git("-C", "theirs", "add", ".")
    run_git("-C", "theirs", *GIT_IDENTITY, "commit", "--message", "First")
    run_git("-C", "theirs", "push", "origin", "main")
    run_git("clone", "--depth", "1", Path("origin").resolve().as_uri(), "job")
    push_concurrent_commit(LEDGER, "weights.pt")


def run_ledger_step(name):
    return run_step(name, "job", LOCK="ganaudit.lock", GITHUB_ACTION_PATH=str(ROOT))


def append_ledger_entry():
    with Path("job", LEDGER).open("a") as file:
        file.write("ours\n")


def test_action_appends_to_the_latest_ledger_without_changing_its_checkout(checkout):
    assert run_ledger_step("Fetch the latest ledger").returncode == 0
    append_ledger_entry()
    Path("job/.gitignore").write_text("*.lock")
    Path("job/ganaudit.lock/.busy").touch()
    push_concurrent_commit("weights.pt")
    assert run_ledger_step("Push the ledger").returncode == 0
    assert read_pushed_lines(LEDGER) == ["first", "theirs", "ours"]
    assert read_pushed_lines("weights.pt") == ["first", "theirs", "theirs"]
    files = run_git("-C", "origin", "ls-tree", "-r", "--name-only", "main").split()
    assert files == [LEDGER, "weights.pt"]
    assert Path("job/weights.pt").read_text() == "first\n"


def test_repeated_audit_pushes_nothing_and_a_concurrent_entry_is_never_overwritten(checkout):
    run_ledger_step("Fetch the latest ledger")
    push_concurrent_commit(LEDGER)
    assert run_ledger_step("Push the ledger").returncode == 0
    append_ledger_entry()
    assert "is not recorded" in run_ledger_step("Push the ledger").stderr
    assert read_pushed_lines(LEDGER) == ["first", "theirs", "theirs"]


@pytest.mark.parametrize(
    "git_arguments",
    [["checkout", "--detach"], ["remote", "set-url", "--push", "origin", "nowhere"]],
)
def test_job_that_cannot_push_stops_before_the_audit(checkout, git_arguments):
    run_git("-C", "job", *git_arguments)
    result = run_ledger_step("Fetch the latest ledger")
    assert (result.returncode, "could not be recorded" in result.stderr) == (2, True)


def protect_branch():
    """Reject every push with a hook, which, like a branch rule, `--dry-run` does not trigger."""
    hook = Path("origin/hooks/pre-receive")
    hook.write_text("#!/bin/sh\nexit 1\n")
    hook.chmod(0o755)


@pytest.mark.parametrize("system", ["github", "gitlab"])
def test_failing_result_is_published_after_its_entry_is_pushed(checkout, fake_ganaudit, system):
    exit_code, output, *_ = run_action() if system == "github" else run_gitlab_job("release")
    assert (exit_code, "VERDICT" in output) == (1, True)
    assert read_pushed_lines(LEDGER) == ["first", "theirs", "ours"]
    assert Path("job/weights.pt").read_text() == "first\n"
    assert Path("job/ganaudit-card/card.json").read_text() == "VERDICT\n"
    assert system == "gitlab" or Path("summary.md").read_text() == "VERDICT\n"


@pytest.mark.parametrize("system", ["github", "gitlab"])
def test_no_result_is_shown_or_uploaded_if_the_branch_rejects_its_entry(
    checkout, fake_ganaudit, system
):
    protect_branch()
    exit_code, output, *_ = run_action() if system == "github" else run_gitlab_job("release")
    assert (exit_code, "is not recorded" in output, "VERDICT" in output) == (2, True, False)
    assert not Path("job/ganaudit-card").exists()
    assert not Path("summary.md").exists()


@pytest.mark.parametrize(("split", "is_cached"), [("holdout", False), ("tuning", True)])
def test_the_action_caches_only_features_and_only_on_the_tuning_split(
    checkout, fake_ganaudit, split, is_cached
):
    cache_steps = [step for step in STEPS.values() if "actions/cache" in step.get("uses", "")]
    step_names = run_action(split)[2]
    assert [step["name"] in step_names for step in cache_steps] == [is_cached] * 2
    paths = {step["with"]["path"].replace("${{ runner.temp }}", "runner") for step in cache_steps}
    cached_files = [file.name for path in paths for file in Path(path).rglob("*")]
    assert cached_files == (["entry"] if is_cached else [])


@pytest.mark.parametrize(("name", "expected"), [("release", []), ("tuning", ["entry"])])
def test_gitlab_caches_only_features_and_only_on_the_tuning_split(
    checkout, fake_ganaudit, name, expected
):
    assert run_gitlab_job(name)[0] == 1
    paths = (GITLAB[".audit"] | GITLAB[name]).get("cache", {}).get("paths", [])
    assert [file.name for path in paths for file in Path("job", path).rglob("*")] == expected
    assert not [*Path("job").glob("[.]*/**/thumbnails")]


def test_no_example_uploads_the_private_review():
    artifact_paths = [
        STEPS["Upload the card"]["with"]["path"],
        *GITLAB[".audit"]["artifacts"]["paths"],
    ]
    assert artifact_paths == ["ganaudit-card/card.*"] * 2
