"""The cards of %tpu_setup and %tpu_status, as text, Markdown and self-contained HTML."""

import re
from dataclasses import dataclass, field
from html import escape
from typing import Any, Literal

from IPython import get_ipython
from IPython.display import display

Tone = Literal["good", "note", "warning", "error"]

# Text inherits the page's colour and backgrounds are translucent, so a card reads in light and dark themes alike.
_COLOURS: dict[Tone, str] = {"good": "30,142,62", "note": "66,133,244", "warning": "227,116,0", "error": "217,48,37"}
_CELL = "padding:1px 16px 1px 0;border:0;background:none;text-align:left;vertical-align:top;color:inherit"


@dataclass(frozen=True)
class Notice:
    tone: Tone
    text: str

    @property
    def label(self) -> str:
        return "Note" if self.tone == "note" else self.tone.upper()


@dataclass(frozen=True, repr=False)
class Card:
    title: str
    tone: Tone
    rows: dict[str, str] = field(default_factory=dict)
    notices: list[Notice] = field(default_factory=list)
    code: str = ""  # folded away in HTML, and left out of text

    def __repr__(self) -> str:
        width = max(map(len, self.rows), default=0)
        rows = [f"  {label:<{width}}  {value}" for label, value in self.rows.items()]
        return "\n".join([self.title, *rows, *(f"{notice.label}: {notice.text}" for notice in self.notices)])

    def markdown(self) -> str:
        """A fenced block, which no value can break out of and every forum shows alike."""
        text = repr(self)
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
        return f"{fence}text\n{text}\n{fence}"

    def _repr_html_(self) -> str:
        rows = "".join(
            f'<tr style="background:none"><th scope="row" style="{_CELL};font-weight:400;opacity:.75;'
            f'white-space:nowrap">{escape(label)}</th><td style="{_CELL}">{escape(value)}</td></tr>'
            for label, value in self.rows.items()
        )
        # The classes keep MathJax from reading dollar signs as formulas.
        return (
            '<div class="tpumagic-card tex2jax_ignore mathjax_ignore" style="max-width:720px;box-sizing:border-box;'
            "padding:10px 14px;font:13px/1.5 system-ui,sans-serif;overflow-wrap:anywhere;border-radius:6px;"
            f'border:1px solid rgba(128,128,128,.35);border-left:4px solid rgb({_COLOURS[self.tone]})">'
            f'<div style="font-size:14px;font-weight:600">{escape(self.title)}</div>'
            '<table style="margin:4px 0 0;border:0;border-collapse:collapse;table-layout:auto;font:inherit;'
            f'color:inherit">{rows}</table>'
            f"{''.join(map(_notice_html, self.notices))}{_code_html(self.code) if self.code else ''}</div>"
        )

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(repr(self))

    def show(self) -> None:
        if get_ipython():
            display(self)
        else:
            print(self)


def _notice_html(notice: Notice) -> str:
    return (
        f'<div role="{"note" if notice.tone == "note" else "alert"}" style="margin-top:6px;padding:6px 10px;'
        f'border-radius:4px;background:rgba({_COLOURS[notice.tone]},{0.1 if notice.tone == "note" else 0.22})">'
        f"<b>{notice.label}:</b> {escape(notice.text)}</div>"
    )


def _code_html(code: str) -> str:
    return (
        '<details style="margin-top:6px"><summary style="cursor:pointer;display:list-item">The code that ran</summary>'
        '<pre style="margin:6px 0 0;padding:8px 10px;border-radius:4px;overflow-x:auto;white-space:pre;color:inherit;'
        f'font:12px/1.45 ui-monospace,monospace;background:rgba(128,128,128,.12)">{escape(code)}</pre></details>'
    )
