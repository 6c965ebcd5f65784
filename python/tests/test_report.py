"""The report, as a browser sees it."""

import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest

import manyfit

ATTACKS = ["<script>document.title='run'</script>", "\"><img src=x onerror=document.title='run'>", "</svg><b>&amp;"]

# A headless window is never as narrow as a phone, so each page is measured in a frame.
MEASURE = r"""
const faults = frame => {
  const page = frame.contentDocument, view = frame.contentWindow, found = [];
  page.querySelectorAll('details').forEach(details => details.open = true);
  if (page.documentElement.scrollWidth > page.documentElement.clientWidth) found.push('scrolls sideways');
  page.querySelectorAll('script, img, b, i, svg text').forEach(own => found.push('has a ' + own.tagName));
  const texts = page.createTreeWalker(page.body, NodeFilter.SHOW_TEXT), range = page.createRange();
  for (let text; text = texts.nextNode();) {
    if (parseFloat(view.getComputedStyle(text.parentElement).fontSize) < 11) found.push('small: ' + text.data);
    const card = text.parentElement.closest('.card, body').getBoundingClientRect();
    for (const number of text.data.matchAll(/(?<![\w/-])\u2212?\d+([.,]\d+)*(e\u2212?\d+)?(?![\w/-])/g)) {
      range.setStart(text, number.index), range.setEnd(text, number.index + number[0].length);
      const boxes = [...range.getClientRects()];
      if (boxes.some(box => Math.abs(box.top - boxes[0].top) > 4)) found.push('broken: ' + number[0]);
      if (boxes.some(box => box.left < card.left || box.right > card.right)) found.push('outside: ' + number[0]);
    }
  }
  const charts = page.querySelectorAll('.plot, th.whisker');
  for (const chart of charts) {
    const ticks = [...chart.querySelectorAll('span')].filter(tick => tick.offsetWidth);
    if (!ticks.some(tick => tick.closest('.ticks'))) found.push('no scale: ' + chart.parentElement.textContent);
    const boxes = ticks.map(tick => tick.getBoundingClientRect());
    boxes.forEach((a, at) => boxes.slice(0, at).forEach(b => {
      const overlaps = a.left < b.right && b.left < a.right && a.top < b.bottom - 3 && b.top < a.bottom - 3;
      if (overlaps) found.push('overprinted: ' + ticks[at].textContent);
    }));
  }
  for (const axis of page.querySelectorAll('.ticks, .levels')) {
    const values = [...axis.children].map(tick => Number(tick.textContent.replaceAll('\u2212', '-')));
    const steps = values.slice(1).map((value, at) => value - values[at]);
    if (steps.some(step => step === 0 || Math.abs(step / steps[0] - 1) > 1e-3)) found.push('uneven: ' + values);
  }
  const isDark = view.matchMedia('(prefers-color-scheme: dark)').matches;
  return {faults: found, seen: [view.innerWidth, isDark], charts: charts.length, text: page.body.textContent};
};
onload = () => document.body.textContent = JSON.stringify([...document.querySelectorAll('iframe')].map(faults));
"""
SCREENS = [(390, True), (1280, False)]


def measure(pages, folder):
    """What Chromium makes of each page, on each screen."""
    browser = shutil.which("chromium") or shutil.which("chrome")
    if browser is None and not os.environ.get("CI"):
        pytest.skip("needs Chromium")
    styles = [f"width:{width}px; color-scheme:{'dark' if dark else 'light'}" for width, dark in SCREENS]
    frames = [f'<iframe style="{style}" srcdoc="{html.escape(page)}"></iframe>' for page in pages for style in styles]
    text = f'<!doctype html><meta charset="utf-8"><script>{MEASURE}</script><body>{"".join(frames)}'
    (folder / "frames.html").write_text(text, encoding="utf-8")
    quiet = ["--no-first-run", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    flags = ["--headless", "--disable-gpu", "--disable-quic", *quiet, f"--user-data-dir={folder / 'profile'}"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [browser, *flags, "--hide-scrollbars", "--dump-dom", (folder / "frames.html").as_uri()]
    page = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout
    found = json.loads(html.unescape(re.search("<body>(.*)</body>", page, re.DOTALL)[1]))
    assert [tuple(own["seen"]) for own in found] == SCREENS * len(pages)
    return found


def test_pages_read_on_a_phone_and_users_text_stays_text(frame, tmp_path):
    random = np.random.default_rng(2)
    long = "europe/united-kingdom/greater-london/high-street-stores/branch-{}/grocery-and-household-department"
    frame = frame.assign(
        attack=frame.g.replace(dict(zip("abc", ATTACKS, strict=True))),
        odd=frame.g.replace(
            dict(zip("abcde", ["", "שלום עולם", long.format(1), long.format(2), "W" * 48], strict=True))
        ),
        zoned=pd.Timestamp("2024-03-09 21:30", tz="America/New_York") + pd.to_timedelta(frame.t * 17, "min"),
        day=pd.Timestamp("2001-01-01") + pd.to_timedelta(frame.t * 9 + (frame.t > 25) * 5500, "D"),
        month=pd.period_range("2020-01", periods=40, freq="M")[frame.t],
        huge=frame.y * -1.2345e150,
        tiny=frame.y * 1e-150,
        near=frame.x * 123456.789 + frame.y * 1e-2,
    ).rename(columns={"z": "<i>z"})
    genes = pd.DataFrame(random.normal(size=(200, 40)) + 2 * frame.x.to_numpy()[:, None] * (np.arange(40) < 5))
    genes = frame.join(genes.add_prefix("gene"))
    fits = [
        manyfit.fit(frame, "y ~ `<i>z`", by="attack"),
        manyfit.fit(frame, "y ~ `<i>z`", by="attack", order="zoned", window=10),
        manyfit.fit(frame, "y ~ x", by="odd", order="day", window="expanding"),
        manyfit.fit(frame, "y ~ x", order="month", by="g", window=12, ridge=1),
        manyfit.fit(frame, "huge + tiny + near ~ x", by=["odd", "firm"], pool=True),
        manyfit.fit(genes, "gene* ~ x + s", by="odd", permutations=99, adjust="bh", pool=True),
        manyfit.fit(genes, "y + near ~ each(gene*) + w", adjust="bh", max_p=0.9),
        manyfit.fit(frame, "y ~ x + s", by="t", hypothesis=["x = 2", "s"]),
        manyfit.fit(frame, "huge ~ x + s"),
    ]
    found = measure([fit.report() for fit in fits], tmp_path)
    assert {index: own["faults"] for index, own in enumerate(found) if own["faults"]} == {}
    assert all(own["charts"] >= 2 for own in found)
    assert all(text in own["text"] for own in found[:4] for text in [*ATTACKS, "<i>z"])


def test_the_page_is_written_and_a_saved_model_has_one(frame, tmp_path):
    fit = manyfit.fit(frame, "y ~ x", by="g")
    page = fit.report(tmp_path / "page.html")
    assert page == (tmp_path / "page.html").read_text(encoding="utf-8")
    fit.save(tmp_path / "model.parquet")
    median = f"<strong>{fit.wide.x.median():.2f}</strong>"
    assert median in page and median in manyfit.load(tmp_path / "model.parquet").report()
