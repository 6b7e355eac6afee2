"""What the live viewer costs: runs with headless Chromium on its page, in turn with plain ones.

    python benchmarks/splat_viewer.py SCENE --steps 1000 --device cpu

Other options go to `fucina splat train`, and the times are those that it prints. Without a GPU the
browser draws on the same processor, so leave it a core with `--threads`.
"""

import argparse
import re
import shutil
import statistics
import subprocess
import sys
import tempfile

from playwright.sync_api import sync_playwright


def seconds_of_training(words, page=None):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "fucina", "splat", "train", *words, "-o", folder]
        command += ["--view", "--port", "0"] * bool(page)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(command, **pipes) as run:
            if page:
                page.goto(next(line.split()[-1] for line in run.stdout if "http://" in line))
                page.get_by_text(re.compile(r"Step [\d,]+ of")).wait_for()
            output = run.stdout.read()
    if page:
        page.goto("about:blank")
    if run.returncode:
        sys.exit(output)
    return float(re.search(r"steps, ([\d.]+) s", output)[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--pairs", type=int, default=3)
    options, words = parser.parse_known_args()
    launch = {"executable_path": shutil.which("chromium"), "args": ["--enable-unsafe-swiftshader"]}
    with sync_playwright() as playwright, playwright.chromium.launch(**launch) as browser:
        page, ratios = browser.new_page(viewport={"width": 1280, "height": 720}), []
        for _ in range(options.pairs):
            plain, watched = seconds_of_training(words), seconds_of_training(words, page)
            ratios.append(watched / plain)
            print(f"{plain:.1f} s plain, {watched:.1f} s with the viewer", flush=True)
    print(f"Median: {statistics.median(ratios) - 1:+.1%}")


if __name__ == "__main__":
    main()
