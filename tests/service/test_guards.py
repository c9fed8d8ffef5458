import gzip
import io
import os
import pickle
import re
import sqlite3
import tarfile
import zipfile
from contextlib import closing
from pathlib import Path

import httpx2
import numpy as np
import onnx
import pytest
import schemathesis
import torch
from fastapi.routing import iter_route_contexts
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis.checks import not_a_server_error

from ganaudit.service import api, pages
from tests.service.harness import ApiClient, build_npz, build_tar, make_checkpoint_files, wait_until

PUBLIC_PATHS = {"/api/health", "/", "/sign-in", "/sign-out"}


def list_protected_routes(router, audit_id):
    """Return every route outside `PUBLIC_PATHS`, so that a new route is tested by default."""
    values = {"project": "tiny", "audit": audit_id, "form": "json"}
    routes = [(min(route.methods), route.path) for route in iter_route_contexts(router.routes)]
    return [(method, path.format(**values)) for method, path in routes if path not in PUBLIC_PATHS]


@pytest.fixture(scope="module")
def audit_id(server):
    return server.create_client("tiny").run_audit(make_checkpoint_files(20))["id"]


@pytest.fixture
def http(server):
    return httpx2.Client(base_url=server.url, trust_env=False, verify=False)


def create_revoked_token(server, run_cli):
    token = server.tokens.create_token("tiny", "submit", "former")
    session = server.tokens.create_session(server.tokens.find_token(token))
    state = ["--state", server.state.path]
    assert run_cli("token", "revoke", server.tokens.find_token(token).id, *state)[0] == 0
    assert "revoked  former" in run_cli("token", "list", *state)[1]
    return token, session


def test_api_routes_reject_missing_revoked_and_foreign_tokens(server, http, audit_id, run_cli):
    revoked, foreign = (
        create_revoked_token(server, run_cli)[0],
        server.create_client("no-config").token,
    )
    protected_routes = list_protected_routes(api.router, audit_id)
    assert len(protected_routes) == 8
    for method, path in protected_routes:
        assert http.request(method, path).status_code == 401
        for token, status_code in [(revoked, 401), ("made-up", 401), (foreign, 403)]:
            response = http.request(method, path, headers={"Authorization": f"Bearer {token}"})
            if (path, token) == ("/api/project", foreign):
                assert response.json()["project"] == "no-config"
            else:
                assert response.status_code == status_code, path


def test_pages_reject_missing_revoked_and_foreign_sessions(server, http, audit_id, run_cli):
    revoked = create_revoked_token(server, run_cli)[1]
    foreign = server.tokens.create_session(
        server.tokens.find_token(server.create_client("no-config").token)
    )
    protected_routes = list_protected_routes(pages.router, audit_id)
    assert len(protected_routes) == 6
    for method, path in protected_routes:
        for session, status_code in [("", 401), (revoked, 401), (foreign, 403)]:
            response = http.request(method, path, headers={"Cookie": f"ganaudit_session={session}"})
            assert (response.status_code, "upload" in response.text) == (status_code, False), path


def test_foreign_audit_is_indistinguishable_from_a_missing_one(server, audit_id):
    foreign = server.create_client("no-config")
    for method, suffix in [("GET", ""), ("GET", "/card/json"), ("POST", "/cancel")]:
        existing = foreign.http.request(method, f"/audits/{audit_id}{suffix}")
        missing = foreign.http.request(method, f"/audits/0{suffix}")
        assert (existing.status_code, existing.text) == (404, missing.text)
    assert foreign.http.get("/audits").json() == foreign.http.get("/ledger").json()["entries"] == []


def test_read_only_token_cannot_submit_or_cancel(server, audit_id, run_cli):
    flags = ["--read-only", "--project", "tiny", "--state", server.state.path]
    reader = ApiClient(server, "tiny", run_cli("token", "new", "auditor", *flags)[1].strip())
    assert reader.get_status(audit_id)["state"] == "done"
    assert reader.post_upload(make_checkpoint_files(21)).status_code == 403
    assert reader.http.post(f"/audits/{audit_id}/cancel").status_code == 403


def test_state_directory_is_private_and_stores_no_token_secret(server, client):
    assert server.url.startswith("http://127.0.0.1:")
    assert server.state.path.stat().st_mode & 0o077 == 0
    stored = b"".join(file.read_bytes() for file in server.state.path.glob("service.sqlite*"))
    assert client.token.encode() not in stored


def test_session_cookie_is_not_a_bearer_token_and_is_secure_behind_a_tls_proxy(http, client):
    form = {"token": client.token, "wanted": "//elsewhere.invalid/"}
    response = http.post("/sign-in", data=form, headers={"X-Forwarded-Proto": "https"})
    cookie = response.headers["set-cookie"]
    assert response.headers["location"] == "/"
    assert all(part in cookie for part in ("HttpOnly", "SameSite=lax", "Secure"))
    bearer = {"Authorization": f"Bearer {re.search('=(.*?);', cookie)[1]}"}
    assert http.get("/api/project", headers=bearer).status_code == 401


class CodeExecutingPickle:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def capture_bytes(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def build_zip(name):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(name, b"png")
    return file.getvalue()


def build_onnx_with_external_data():
    tensor = onnx.numpy_helper.from_array(np.zeros(4, np.float32), "w")
    onnx.external_data_helper.set_external_data(tensor, "G.onnx.data")
    node = onnx.helper.make_node("Constant", [], ["out"], value=tensor)
    return onnx.helper.make_model(onnx.helper.make_graph([node], "g", [], [])).SerializeToString()


VALID_FILES = make_checkpoint_files(22)
INVALID_UPLOADS = {
    "oversized": (lambda: {"a.npy": bytes(3 << 20)}, "exceeds the limit of 2 MiB"),
    "oversized in chunks": (lambda: iter([bytes(2**20)] * 3), "exceeds the limit of 2 MiB"),
    "path traversal": (
        lambda: VALID_FILES | {"../../../a.png": b"png"},
        "outside the upload directory",
    ),
    "absolute path": (
        lambda: {str(Path("a.png").resolve()): b"png"},
        "outside the upload directory",
    ),
    "link": (lambda: {"a.npz": {"type": tarfile.SYMTYPE, "linkname": "b.npz"}}, "is a link"),
    "path in a zip": (lambda: {"a.zip": build_zip("../a.png")}, "outside the archive"),
    "path in a tar": (
        lambda: {"a.tgz": gzip.compress(build_tar({"/a.png": b"p"}))},
        "outside the archive",
    ),
    "external data": (
        lambda: {"G.onnx": build_onnx_with_external_data()},
        "refers to external data",
    ),
    "pickle": (
        lambda: VALID_FILES | {"network.pkl": pickle.dumps(CodeExecutingPickle())},
        "is a pickle",
    ),
    "pickle as .pt": (lambda: {"G.pt": pickle.dumps(CodeExecutingPickle())}, "is a pickle"),
    "torch pickle": (
        lambda: {"G.pt": capture_bytes(lambda file: torch.save(CodeExecutingPickle(), file))},
        "is a pickle",
    ),
    "objects": (
        lambda: {"a.npz": build_npz(images=np.array([CodeExecutingPickle()]))},
        "pickle of Python objects",
    ),
    "truncated": (lambda: build_tar(VALID_FILES | {"b.png": b"p"})[:16_900], "not a complete"),
    "compressed": (lambda: gzip.compress(build_tar(VALID_FILES)), "not a complete, uncompressed"),
    "only code": (lambda: {"model.py": b"raise", "ganaudit.toml": b"a = 1"}, "contains no weights"),
}


@pytest.mark.parametrize("case_name", INVALID_UPLOADS)
def test_invalid_upload_is_rejected_and_leaves_no_files(server, client, case_name):
    wait_until(lambda: not server.list_uploads())
    build_upload, reason = INVALID_UPLOADS[case_name]
    files, audits = set(server.directory.rglob("*")), client.http.get("/audits").json()
    response = client.post_upload(build_upload())
    assert response.status_code == (413 if "oversized" in case_name else 422)
    assert reason in response.json()["detail"]
    assert str(server.directory) not in response.text
    new_names = {path.name for path in set(server.directory.rglob("*")) - files}
    assert not {name for name in new_names if ".sqlite-" not in name}
    assert (client.http.get("/audits").json(), [*Path().iterdir()]) == (audits, [])


@pytest.mark.parametrize(
    "query",
    [
        {"policy": "checkpoint"},
        {"trust_code": "true"},
        {"split": "tuning"},
        {"generator": "stub_generators.py:LinearGenerator"},
        {"generator": "dcgan"},
        {"recipe": "ganaudit.toml"},
        {"name": ".."},
        {"name": "../tiny"},
    ],
    ids=str,
)
def test_submitter_cannot_set_server_options_or_paths(client, query):
    assert client.post_upload(VALID_FILES, **query).status_code == 422


def test_state_dict_requires_a_registered_architecture(server):
    assert (
        "no default architecture"
        in server.create_client("no-config").post_upload(VALID_FILES).json()["detail"]
    )


def test_uploaded_config_and_code_are_ignored(client):
    extra_files = {
        "ganaudit.toml": b'policy = "release"',
        "stub_generators.py": b"raise SystemExit",
    }
    audit_id = client.run_audit(make_checkpoint_files(23) | extra_files)
    card = client.http.get(f"/audits/{audit_id['id']}/card/json").json()
    assert card["policy"]["name"] == "checkpoint"


def test_second_server_on_the_same_state_directory_is_rejected(server, run_cli):
    exit_code, _, stderr = run_cli(
        "serve", server.directory / "tiny", "--port", 0, "--state", server.state.path
    )
    assert (exit_code, "Another server is using" in stderr) == (2, True)


def test_serve_rejects_a_missing_lock_and_a_newer_database_schema(run_cli):
    assert "There is no lock" in run_cli("serve", "--port", 0)[2]
    with closing(sqlite3.connect("ganaudit-service/service.sqlite")) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (1,)
        database.execute("PRAGMA user_version = 2")
    assert "schema version 2" in run_cli("serve", "--port", 0)[2]


def test_schemathesis_finds_no_server_error(server, client, http, audit_id):
    @schemathesis.serializer("application/x-tar")
    def serialize_tar(context, value):
        return getattr(value, "data", value)

    schema = schemathesis.openapi.from_dict(http.get("/openapi.json").json())
    headers, status_codes = {"Authorization": f"Bearer {client.token}"}, set()
    for operation in (result.ok() for result in schema.get_all_operations()):
        modes = schemathesis.GenerationMode
        cases = operation.as_strategy(modes.POSITIVE)
        if [*operation.query]:
            cases |= operation.as_strategy(modes.NEGATIVE)

        @given(case=cases)
        @settings(max_examples=15, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
        def send_request(case):
            valid_parameters = {"project": "tiny"} | (
                {"audit": audit_id} if len(status_codes) % 2 else {}
            )
            case.path_parameters |= {
                name: value
                for name, value in valid_parameters.items()
                if name in case.path_parameters
            }
            response = case.call(base_url=server.url, headers=headers)
            case.validate_response(response, checks=[not_a_server_error])
            status_codes.add(response.status_code)

        send_request()
    assert {200, 404, 422} <= status_codes


def test_session_expires(server, client, monkeypatch):
    token = server.tokens.find_token(client.token)
    assert server.tokens.find_session_token(server.tokens.create_session(token)) == token
    monkeypatch.setattr("ganaudit.service.database.SESSION_SECONDS", -1)
    assert server.tokens.find_session_token(server.tokens.create_session(token)) is None
