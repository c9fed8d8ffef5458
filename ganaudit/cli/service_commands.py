"""The audit service's commands: `serve` and `token`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ganaudit.cli.app import VerboseFlag, app, declare_option, format_example, register_command
from ganaudit.cli.console import create_progress
from ganaudit.runtime.errors import ConfigurationError, require_extra
from ganaudit.runtime.formatting import escape_control_characters, format_list

if TYPE_CHECKING:
    from ganaudit.service.database import TokenStore

_DEFAULT_STATE_DIRECTORY = Path("ganaudit-service")

StateFlag = Annotated[
    Path,
    declare_option(
        "DIR", "The directory of the service's database, cards and keys. Default: ganaudit-service"
    ),
]

token_group = typer.Typer(
    no_args_is_help=True, epilog=format_example("ganaudit token new vision-team")
)
app.add_typer(token_group, name="token")


@register_command("serve", "ganaudit serve --port 8000")
def run_serve(
    projects: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[PROJECT]...",
            help="The project directories to serve. Default: the working directory.",
        ),
    ] = None,
    port: Annotated[
        int,
        declare_option("N", "The TCP port; 0 picks a free one. Default: 8000.", min=0, max=65535),
    ] = 8000,
    host: Annotated[
        str, declare_option("ADDRESS", "The address to listen on. Default: 127.0.0.1")
    ] = "127.0.0.1",
    state: StateFlag = _DEFAULT_STATE_DIRECTORY,
    workers: Annotated[
        int, declare_option("N", "The number of concurrent audits. Default: 1.", min=1)
    ] = 1,
    scheduler: Annotated[
        str | None,
        declare_option(
            "ADDRESS", "A Dask scheduler whose workers extract the features. Default: local."
        ),
    ] = None,
    upload_limit: Annotated[
        int, declare_option("MIB", "The maximum size of an upload. Default: 20480.", min=1)
    ] = 20_480,
    time_limit: Annotated[
        int, declare_option("SECONDS", "The timeout of an audit. Default: 43200.", min=1)
    ] = 43_200,
    memory_limit: Annotated[
        int | None,
        declare_option(
            "MIB", "The memory limit of an audit. Default: 75% of RAM divided by --workers.", min=1
        ),
    ] = None,
) -> None:
    """Run the audit service, which keeps the holdout on this machine."""
    with require_extra("service", "The service, which runs on Linux and macOS,"):
        from ganaudit.service import server
    from ganaudit.service.messages import ResourceLimits

    memory_mib = memory_limit or server.get_default_memory_limit_mib(workers)
    server.run_server(
        project_directories=projects or [Path()],
        state_directory=state,
        address=(host, port),
        limits=ResourceLimits(upload_mib=upload_limit, seconds=time_limit, memory_mib=memory_mib),
        worker_count=workers,
        scheduler=scheduler,
        progress=create_progress(),
    )


@token_group.callback()
def parse_token_options(verbose: VerboseFlag = 0) -> None:
    """Create, list and revoke the service's access tokens."""


@register_command("new", "ganaudit token new vision-team", token_group)
def create_token(
    label: Annotated[str, typer.Argument(help="The token's owner, shown with each audit.")],
    project: Annotated[
        str | None,
        declare_option("NAME", "The token's project. Required if several are served."),
    ] = None,
    read_only: Annotated[
        bool, typer.Option("--read-only", help="Allow reading results, but not submitting.")
    ] = False,
    state: StateFlag = _DEFAULT_STATE_DIRECTORY,
) -> None:
    """Create a token and print it. Only its hash is stored."""
    if not label.strip():
        raise ConfigurationError(
            "LABEL is empty. Pass a non-empty label, as in: ganaudit token new vision-team"
        )
    token_store = _open_token_store(state)
    projects = sorted({token.project for token in token_store.list_tokens()})
    if not project and len(projects) == 1:
        project = projects[0]
    if project is None or project not in projects:
        raise ConfigurationError(
            "--project is missing or unknown. Pass one of the served projects: "
            f"{format_list(projects)}."
        )
    label = escape_control_characters(label)
    print(token_store.create_token(project, "read" if read_only else "submit", label))


@register_command("list", "ganaudit token list", token_group)
def list_tokens(state: StateFlag = _DEFAULT_STATE_DIRECTORY) -> None:
    """List each token's ID, project, scope and label."""
    for token in _open_token_store(state).list_tokens():
        scope = "revoked" if token.revoked else token.scope
        print(f"{token.id:3}  {token.project}  {scope:7}  {token.label}")


@register_command("revoke", "ganaudit token revoke 2", token_group)
def revoke_token(
    token_id: Annotated[
        int, typer.Argument(metavar="ID", min=1, max=10**9, help="The ID that `token list` shows.")
    ],
    state: StateFlag = _DEFAULT_STATE_DIRECTORY,
) -> None:
    """Revoke a token, and end its browser sessions."""
    _open_token_store(state).revoke_token(token_id)
    print(f"Token {token_id} is revoked.")


def _open_token_store(state_directory: Path) -> TokenStore:
    from ganaudit.service.database import StateDirectory, TokenStore

    return TokenStore(StateDirectory.open_directory(state_directory))
