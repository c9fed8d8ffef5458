"""Render self-contained HTML pages, which need no script and no network, from `templates/`."""

from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from ganaudit.metrics.registry import METRICS
from ganaudit.report import charts, descriptions, tables
from ganaudit.runtime.formatting import (
    escape_control_characters,
    format_count,
    format_list,
    format_number,
    format_percent,
)
from ganaudit.schema.card import Card
from ganaudit.schema.diagnosis import Diagnosis
from ganaudit.schema.option_types import MAX_SAMPLE_COUNT
from ganaudit.schema.results import DryRunResult, LabResult
from ganaudit.verdict.criteria import CRITERIA


def render_html(card: Card, template: str = "card.html", **variables: object) -> str:
    """Render `card` with `template`, which is or extends `card.html`, and extra `variables`."""
    return render_page(
        template,
        card=card,
        evidence=card.evidence,
        class_rows=tables.build_class_rows(card),
        class_gains=tables.list_lowest_class_gains(card.evidence),
        **variables,
    )


def render_dry_run_page(dry_run: DryRunResult) -> str:
    """Render the HTML page of `dry_run`. It is private because it contains training images."""
    return render_page("dry_run.html", dry_run=dry_run)


def render_diagnosis_page(diagnosis: Diagnosis, name: str) -> str:
    """Render the HTML page of `diagnosis`, with the run `name` in its title."""
    return render_page("diagnosis.html", diagnosis=diagnosis, name=name)


def render_lab_page(lab: LabResult) -> str:
    """Render the plots and controls of `lab` as an HTML page."""
    return render_page("lab.html", lab=lab)


def render_page(template: str, **variables: object) -> str:
    """Render `template`, a path under `templates/`, with `variables` HTML-escaped."""
    return _get_environment().get_template(template).render(variables)


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("ganaudit.report"),
        autoescape=True,
        finalize=_escape_value,
        undefined=StrictUndefined,
        optimized=False,  # each template is rendered once, so constant folding only costs time
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        CRITERIA=CRITERIA,
        METRICS=METRICS,
        MAX_SAMPLE_COUNT=MAX_SAMPLE_COUNT,
        charts=charts,
        descriptions=descriptions,
        tables=tables,
    )
    environment.filters.update(
        format_count=format_count,
        format_integer=tables.format_integer,
        format_list=format_list,
        format_number=format_number,
        format_percent=format_percent,
        compute_overall_estimate=tables.compute_overall_estimate,
    )
    return environment


def _escape_value(value: object) -> object:
    if isinstance(value, str) and not isinstance(value, Markup):
        return escape_control_characters(value)
    return value
