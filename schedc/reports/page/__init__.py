"""A schedule as one self-contained web page, and in short for a notebook.

`layout` places chips and links, `film` and `holdings` work out what happens to them round by
round, `drawing` writes the picture, and player.js animates it.
"""

from __future__ import annotations

from string import Template

from schedc.reports import text, tree
from schedc.reports.page import drawing, film
from schedc.reports.page.film import Film
from schedc.reports.page.layout import MOST_CHIPS, Layout, lay_out
from schedc.reports.subject import Subject
from schedc.reports.tree import Bar, Bars, Facts, Markup, Section, as_html, joined, tag, trusted
from schedc.reports.wording import seconds, size

MOST_COMPACT_CHIPS = 64
MOST_PHASES, MOST_COMPACT_PHASES = 2000, 100


def full(subject: Subject) -> str:
    module, (layout, played, svg) = subject.module, _scene(subject, MOST_CHIPS)
    phases = [text.phase_table(module, MOST_PHASES), Facts(text.setting(module))]
    body = Template(trusted("page.html")).substitute(
        heading=_heading(subject),
        fault=_fault(subject),
        mesh=svg,
        note=joined(layout.note, None if played else f". No rounds to play: {subject.unpriced}"),
        parts=_parts(subject),
        backends=joined(as_html(text.payoff(subject)), as_html(text.backends(subject.advice))),
        cost=as_html(text.cost(subject)),
        verdict=as_html(Section("Verdict", [tag("pre.words", str(subject.verdict))])),
        phases=as_html(Section("Phases", phases)),
        data=film.packed(subject, layout.chips, played),
    )
    return tree.document(module.title, Markup(body), trusted("player.js"))


def compact(subject: Subject) -> str:
    """A fragment without scripts, which notebooks may strip, and without a new search."""
    layout, played, svg = _scene(subject, MOST_COMPACT_CHIPS)
    note = "; ".join(filter(None, [layout.note, "darker links are busier" if played else ""]))
    phases = tree.markup(text.phase_table(subject.module, MOST_COMPACT_PHASES), "Phases")
    beside = tag("div.beside", tag("figure", svg, tag("figcaption", note)), phases)
    style = tag("style", trusted("summary.css"))
    return tag("div.schedc.compact", style, _heading(subject), _fault(subject), beside)


def _scene(subject: Subject, most: int) -> tuple[Layout, Film | None, Markup]:
    """Where things lie, what happens to them if the schedule has rounds, and the picture."""
    topology, fault = subject.module.topology, subject.verdict.counterexample
    wrong, link, number = (fault.chip, fault.link, fault.round) if fault else (None, None, None)
    # The ring goes round the chip that should have sent, if there is one.
    blamed = fault.stops_at if fault and fault.stops_at is not None else wrong
    layout = lay_out(topology, [c for c in (*(link or ()), blamed, wrong) if c is not None], most)
    pairs = drawing.pairs(layout, topology)
    played = None if subject.unpriced else film.film(subject.module, pairs, number)
    if played and subject.kernel:
        played = played.overlapped(topology, subject.seconds)
    load = played.load.tolist() if played else [0.0] * len(pairs)
    return layout, played, drawing.draw(layout, topology, load, blamed, link)


def _heading(subject: Subject) -> Markup:
    module, verdict, figures = subject.module, subject.verdict, []
    status = "proved, approximate" if verdict and verdict.approximate else verdict.status
    badges = [module.algorithm, "pallas"] if subject.kernel else [module.algorithm]
    badges += [module.compression.codec.name] if module.compression else []
    first = tag(f"span.badge.{verdict.status}", status)
    row = tag("p.badges", first, (tag("span.badge", words) for words in badges))
    if not subject.unpriced:
        figures.append(("modelled time", seconds(subject.seconds)))
    if subject.bound:
        figures.append(("lower bound", seconds(subject.bound.seconds)))
    if subject.ratio is not None:
        figures.append(("time / bound", f"{subject.ratio:.3f}"))
    if not subject.unpriced:
        figures.append(("rounds", f"{subject.cost.rounds:,}"))
        figures.append(("sent by the busiest chip", size(subject.cost.bytes_per_chip)))
    return joined(tag("header", tag("h1", module.title), row), tree.figures(figures))


def _fault(subject: Subject) -> Markup:
    verdict = subject.verdict
    return joined() if verdict else tag(f"pre.words.alarm.{verdict.status}", str(verdict))


def _parts(subject: Subject) -> Markup:
    """The modelled time, where the timeline of the links is not all of it."""
    if subject.kernel:
        words = "The rounds and the timeline show the tables run once on the whole payload."
        time = seconds(subject.seconds)
        return tag("p", f"{words} A kernel runs them on stripes that overlap, in {time}.")
    if not (words := text.parts(subject)):
        return joined()
    bar = Bars([Bar("modelled time", subject.parts, seconds(subject.seconds))])
    return joined(tree.markup(bar), tag("p", f"{words}. The timeline shows the links' part."))
