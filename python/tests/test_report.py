"""The report, as a browser sees it."""

import os
import re
import shutil
import subprocess

import pytest

import manyfit

ATTACKS = ["<script>document.title='run'</script>", "\"><img src=x onerror=document.title='run'>", "</svg><b>&amp;"]


@pytest.mark.parametrize("options", [{}, {"order": "t", "window": 10}])
def test_users_text_stays_text_in_chromium(frame, tmp_path, options):
    browser = shutil.which("chromium") or shutil.which("chrome")
    if browser is None and not os.environ.get("CI"):
        pytest.skip("needs Chromium")
    frame = frame.assign(g=frame.g.replace(dict(zip("abc", ATTACKS, strict=True)))).rename(columns={"x": "<i>x"})
    manyfit.fit(frame, "y ~ `<i>x`", by="g", **options).report(tmp_path / "page.html")
    quiet = ["--no-first-run", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    flags = ["--headless", "--disable-gpu", "--disable-quic", *quiet, f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [browser, *flags, "--dump-dom", (tmp_path / "page.html").as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert "<h3>&lt;script&gt;document.title='run'&lt;/script&gt;</h3>" in page
    assert "<h3>&lt;/svg&gt;&lt;b&gt;&amp;amp;</h3>" in page
    assert not re.search(r"<(script|img|b|i)\b", re.sub(r'"[^"]*"', "", page.replace('"&gt;&lt;img', "")))
    assert page.count("<svg") > 10
